import io

import pytest

from mltrace.record.secrets.redact import Redactor, find_secrets

SECRET = "s3cr3t-Value9"


@pytest.mark.parametrize(
    "holder",
    [
        {"HF_TOKEN": SECRET},
        {"env": {"AWS_SECRET_ACCESS_KEY": SECRET}},
        {"args": {"api-key": SECRET}},
        {"args": {"dbPassword": SECRET}},
        {"OPENAI_KEY": SECRET},
        {"DB_PWD": SECRET},
        {"WANDBKEY": SECRET},
        ["curl", "-H", f"Authorization: Basic {SECRET}"],
        ["curl", "--token", SECRET],
        ["train", f"--wandb_api_key={SECRET}"],
        ["bash", "-c", f"cd x && HF_TOKEN='{SECRET}' python a.py"],
        ["bash", "-c", f"python a.py --password {SECRET} --other 1"],
        ["curl", "-H", f"Authorization: Bearer {SECRET}"],
        {"data": f"https://me:{SECRET}@example.com/x"},
        {"data": f"https://example.com/x?a=1&X-Amz-Signature={SECRET}&b=2"},
        {"args": {"config": f'{{"api_key": "{SECRET}"}}'}},
    ],
)
def test_secrets_are_hidden_where_they_stand_and_where_they_echo(holder):
    redactor = Redactor(find_secrets(holder))
    assert SECRET not in str(redactor.tree(holder))
    assert redactor.text(f"using {SECRET}.") == "using ***."


def test_ordinary_settings_stay():
    settings = {
        "TOKENIZERS_PARALLELISM": "false",
        "max_tokens": 1000000,
        "tokenizer": "gpt2-large",
        "eos_token": "</end>",
        "pad_token": "endoftext",
        "PWD": "/absent/folder",
        "metric_key": "rouge1_f",
        "num_pass": 2,
        "secret_len": 100,
        "text_key": "input_ids",
        "num_key_value_heads": 8,
        "use_auth_token": True,
        "SSH_AUTH_SOCK": "/run/agent.1234",
        "url": "https://example.com:8080/a@b",
        "command": ["train", "--use_token", "--lr", "2e-5", "echo $HF_TOKEN; TOKEN=$X y"],
    }
    assert list(find_secrets(settings)) == []
    assert Redactor().tree(settings) == settings


def test_a_short_secret_is_hidden_beside_its_name_only():
    redactor = Redactor(find_secrets({"password": 1234}))
    assert redactor.tree(
        {"password": 1234, "c": ["--pass", "ab", "token=xy z", "--password=$a,b"]}
    ) == {
        "password": "***",
        "c": ["--pass", "***", "token=*** z", "--password=***"],
    }
    assert redactor.text("step 1234") == "step 1234"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", 'API_KEY = "SECRET"\ntoken = tokenizer(x)\npassword: SecretStr'),
        ("a.py", 'api_key: str | None = "SECRET"'),
        ("a.py", 'os.environ.setdefault("WANDB_API_KEY", "SECRET")'),
        ("a.sh", "export HF_TOKEN=SECRET"),
        ("a.sh", "train --api_key SECRET"),
        ("a.sh", "echo ${MY_TOKEN:-SECRET}"),
        (
            "d",
            "diff --git a/c.yaml b/c.yaml\n+password: SECRET\n"
            "diff --git a/a.py b/a.py\n+token = tokens",
        ),
    ],
)
def test_files_lose_their_literals_and_keep_their_expressions(name, text):
    assert Redactor().file(name, text.replace("SECRET", SECRET)) == text.replace("SECRET", "***")


@pytest.mark.parametrize("before", [(1 << 22) - 5, (1 << 22) + (1 << 16) - 5])
def test_a_secret_across_two_reads_of_one_huge_line(before):
    target = io.BytesIO()
    Redactor([SECRET]).copy(io.BytesIO(b"\xff" * before + SECRET.encode() + b"!"), target)
    assert target.getvalue() == b"\xff" * before + b"***!"
