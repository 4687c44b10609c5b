"""Names and shapes from both sides. Every token is assembled here, and opens nothing."""

import io
import json
import random

import pytest

from mltrace.record.secrets.names import SecretNames
from mltrace.record.secrets.redact import Redactor, find_secrets
from tests.helpers import OFFLINE, PYTHON

RANDOM = "q7Zt" + "4mK9x2Lp"
HEX = "0a1b2c3d" * 4
FILLER = "Ab1" * 14
SECRET_NAMES = """HF_TOKEN HF_TOKEN_WRITE HF_WRITE_TOKEN HUGGING_FACE_HUB_TOKEN OPENAI_API_KEY_PROD
    WANDB_API_KEY_2 WANDB_API_KEY2 DB_PASS db_pass PGPASSWORD MYSQL_PWD awsSecretAccessKey APIKey
    HFToken hftoken SECRET_KEY_BASE client-secret SLACK_WEBHOOK_URL ALERT_WEBHOOK GITHUB_PAT
    TOKEN_GITHUB TOKEN_PROD CI_JOB_TOKEN AWS_SESSION_TOKEN AZURE_OPENAI_KEY_EASTUS x-api-key
    smtp_password_old MLFLOW_TRACKING_PASSWORD credentials api_keys refresh_token ACME_KEY my_token
    NGC_CLI_API_KEY REDIS_AUTH ssh_passphrase OPENAI_API_KEY_FOR_EVALS SSHPASS
    TOKEN_FOR_UPLOAD ACME_TOKEN_STAGING_EU PASSCODE"""
ORDINARY = {
    "eot_token": 128009,
    "EOT_TOKEN": "128009",
    "pad_token": "<pad>",
    "user_token": "<|user|>",
    "hf_pad_token": "endoftext",
    "reward_token": "good",
    "vision_start_token_id": 151652,
    "image_token": "IMG_CONTEXT",
    "token": 50256,
    "max_tokens": 100_000_000,
    "max_new_tokens": 512,
    "tokens_per_step": 4194304,
    "token_budget": 20_000_000_000,
    "token_mixer": "attention",
    "TOKEN_POOLING": "weighted_mean",
    "tokenizer": "meta-llama/Llama-3.1-8B",
    "HF_TOKEN_PATH": "/absent/token",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "cache_key": HEX,
    "CACHE_KEY": "v2-tokenized-2024",
    "SORT_KEY": "timestamp",
    "text_key": "input_ids",
    "arch_key": "Mixtral-8x7B-Instruct",
    "key": "validation_loss",
    "key_dim": 64,
    "ignore_keys": "past_key_values",
    "monkey": "capuchin2go4",
    "ssh_key": "keys/deploy.pem",
    "api_key_env": "OPENAI_API_KEY",
    "api_key_rotation": 90,
    "forward_pass": "training",
    "FORWARD_PASS": "training",
    "lowering_pass": "inline",
    "warm_pass": "calibration",
    "attention_pass": "flash_attention",
    "sink_token": "first_token",
    "S3_KEY": "data/train.bin",
    "pass_at_k": 1000,
    "pass_rate": 0.875,
    "bypass": "layer_norm",
    "pin_memory": "cuda:0",
    "password_min_length": 12,
    "secret_name": "training-credentials",
    "GOOGLE_APPLICATION_CREDENTIALS": "/absent/account.json",
    "auth_type": "kerberos",
    "author": "someone",
    "signature": "serving_default",
    "OLDPWD": "/absent/folder",
    "model": "task-specific-distillation-of-a-large-model",
}


def masked(holder, **names):
    names = SecretNames(**names)
    return Redactor(find_secrets(holder, names=names), names).tree(holder)


def spellings(name, value):
    """Return the ways in which one setting reaches a job."""
    return [
        {"env": {name: value}},
        ["train", f"--{name}", str(value)],
        ["train", f"--{name}={value}"],
        ["sh", "-c", f"{name}='{value}' train --model.{name} '{value}'"],
        {"options": json.dumps({name: value})},
    ]


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_name_hides_even_a_value_of_plain_words(name):
    for value in (RANDOM, "correct-horse"):
        for holder in spellings(name, value):
            assert value not in str(masked(holder))
            assert value in set(find_secrets(holder))


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_setting_is_left_alone(name):
    for holder in spellings(name, ORDINARY[name]):
        assert masked(holder) == holder
        assert not list(find_secrets(holder))


@pytest.mark.parametrize("name", ["password", "DB_PASS", "DB_PASSWORD_PROD", "NAS_PASS", "api_key"])
@pytest.mark.parametrize("value", [4821, 20240131, "training"])
def test_a_password_may_be_a_number_or_a_word(name, value):
    assert masked({name: value}) == {name: "***"}


@pytest.mark.parametrize(
    "name",
    [
        "acme_key",
        "sink_token",
        "warm_pass",
        "VAULT_SECRET_ID",
        "S3_KEY",
        "NEW_TOKEN",
        "AUTH_HEADER",
    ],
)
def test_under_a_doubtful_name_the_value_decides(name):
    assert masked({name: HEX}) == {name: "***"}
    assert masked({name: "mean"}) == {name: "mean"}


def test_a_bare_key_is_judged_with_the_key_above_it():
    config = {"wandb": {"key": "horse"}, "cache": {"key": HEX}}
    assert masked(config) == {"wandb": {"key": "***"}, "cache": {"key": HEX}}


@pytest.mark.parametrize(
    "token",
    [
        *(f"gh{kind}_{FILLER}" for kind in "pousr"),
        *(f"xox{kind}-12-34-{FILLER}" for kind in "bpa"),
        *(f"{prefix}-{FILLER}" for prefix in ("glpat", "gldt", "sk-ant", "nvapi", "xapp-1")),
        *(f"{prefix}_{FILLER}" for prefix in ("hf", "gsk", "r8", "npm", "sk_live", "wandb_v1")),
        "AIza" + FILLER,
        "dapi" + HEX,
        "ASIA" + "A1" * 8,
        ".".join(["eyJ" + FILLER] * 3),
    ],
    ids=lambda token: token[:6],
)
def test_a_token_is_known_by_its_shape(token):
    assert Redactor().text(f"got {token}, twice: '{token}'") == "got ***, twice: '***'"
    assert masked({"note": token}, exempt=("note",)) == {"note": "***"}


@pytest.mark.parametrize(
    "text",
    [
        "https://hooks.slack.com/services/T0/B0/{}",
        "https://discord.com/api/webhooks/1234567/{}",
        "https://api.telegram.org/bot1234567:AA{}/sendMessage",
        "https://example.com/data?X-Amz-Signature={}&part=1",
        "-----BEGIN PRIVATE" + " KEY-----\n{}\n-----END PRIVATE KEY-----",
        "------BEGIN RSA PRIVATE" + " KEY-----\n-{0}\n-{0}\n------END RSA PRIVATE KEY-----",
    ],
    ids=["slack", "discord", "telegram", "signed", "key", "key removed in a diff"],
)
def test_a_secret_is_known_by_what_surrounds_it(text):
    assert FILLER not in Redactor().text(text.format(FILLER))


def test_the_user_overrules_the_judgement_of_names():
    names = {"added": ("env.DOOR_*", "site-code"), "exempt": ("door_colour", "args.api_key")}
    for name in ("DOOR_CODE", "site_code"):
        for holder in spellings(name, "sesame"):
            assert "sesame" not in str(masked(holder, **names))
    for name in ("DOOR_COLOUR", "api-key"):
        for holder in spellings(name, "sesame"):
            assert masked(holder, **names) == holder


def test_a_secret_longer_than_what_is_judged_is_hidden_whole():
    assert masked(f"run token={FILLER * 50} next") == "run token=*** next"


def test_thousands_of_secrets_are_masked_as_a_few_are():
    draw = random.Random(0)
    values = [draw.randbytes(draw.choice([3, 10, 24, 100])).hex() for _ in range(2000)]
    log = "".join(f"{value} is line {n}\n" for n, value in enumerate(values)).encode()
    redactor, target = Redactor(values), io.BytesIO()
    redactor.copy(io.BytesIO(log), target)
    assert target.getvalue().decode() == "".join(f"*** is line {n}\n" for n in range(2000))
    assert redactor.keeping_length(f"a {values[0]}".encode()) == b"a " + b"*" * len(values[0])


def test_the_config_keys_reach_params_code_and_log(ws):
    ws.env["DOOR_CODE"] = "from-the-shell"
    script = """
        import os, sys
        door_code = "in-the-script"
        print(door_code, os.environ["DOOR_CODE"], os.environ["NCCL_AUTH"], *sys.argv[1:])
    """
    settings = ["secrets.names=[door_code,pin]", "secrets.exempt=NCCL_AUTH", "args.pin=4821"]
    ws.run_python(script, *settings, "env.NCCL_AUTH=kerberos", "args.forward_pass=training")
    params, artifacts = ws.run.header.params, ws.run.artifacts
    assert (params["args.pin"], params["env.NCCL_AUTH"]) == ("***", "kerberos")
    assert params["secrets.names"] == "[door_code,pin]"
    published = artifacts.log("run").read_text()
    assert published == "*** *** kerberos --pin 4821 --forward_pass training\n"
    assert 'door_code = "***"' in (artifacts.script_copies / "job.py").read_text()
    assert json.loads(artifacts.provenance.read_text())["env"]["NCCL_AUTH"] == "kerberos"


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["secrets.names='CODE=sesame'"], "without their values"),
        (["secrets.names=[A_B]", "secrets.exempt=[a-b]"], "Keep it in one"),
    ],
)
def test_a_mistake_in_the_keys_is_refused(ws, settings, advice):
    done = ws.mltrace("run", OFFLINE, *settings, "--", PYTHON, "-V", status=2)
    assert advice in done.stderr
    assert "sesame" not in done.stderr


def test_a_point_keeps_the_identity_that_the_first_release_gave_it(ws):
    ws.mltrace("run", OFFLINE, "args.lr=0.1", "env.HF_TOKEN=sesame", "--", "true")
    assert ws.run.header.tags["mltrace.point"] == "2e20fd8f97234bcd"
