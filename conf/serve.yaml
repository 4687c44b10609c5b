defaults:
  - serve_schema
  - common
  - _self_
  - profiler: auto
  - server: null
  - experiment: null
  - arm: null

# server=sglang_llm and server=sglang_diffusion are presets; experiment=h3_flash_ncu is a recipe.
# @OUT@ in a command is the replica's own folder. JSON files written there become metrics.
server:
  command: null         # a line or a list, followed by args.*; by default a small attention service
  url: null             # use a server that is already running, such as https://HOST:8000
  host: 127.0.0.1       # pass it on as ${server.host}
  health: /health       # polled until it answers 2xx
  metrics: /metrics     # its Prometheus metrics, read during stages; null reads none
  start_timeout_s: 1800
  port_span: 1          # how many ports the server takes from ports.http up
client:
  command: null         # a line or a list; by default a small built-in driver
  api: null             # the driver's API: completions, chat, video or attention
  args: {}              # the client's flags, written like args
  env: {}               # added to env
  timeout_s: null
load:                   # stages of load on one start of the server, to find its capacity
  concurrency: null     # requests in flight, with a stage for each value: [1,4,16]
  rate: null            # or arrivals a second, sent by aiperf: [5,10], or auto to search
  max: 1024             # the highest load that a search tries
  seconds: 30           # the measured time of each stage
  warmup_s: 5           # the time under the same load before that
  timeout_s: 120        # a request that takes longer has failed
  input_tokens: 128     # about how long each random prompt is
  output_tokens: 64     # the limit of each answer
  dataset: null         # prompts for aiperf: a file of JSON lines, each with a "text"
  generator: auto       # aiperf uses it for concurrency stages too
  aiperf: aiperf        # the program, from an environment of its own
  aiperf_args: {}       # more flags for it, written like args
  tokenizer: null       # its tokenizer, as a name or a folder; by default the model's
slo:                    # the targets; without a list of loads, mltrace searches the concurrency
  ttft_ms: null         # time to first token
  itl_ms: null          # inter-token latency: the mean gap between the tokens of one answer
  latency_ms: null      # time to the end of the answer
  percentile: 99        # the share of the answered requests that must keep each limit
  error_pct: 1          # the share of the requests that may fail
ports:                  # all must be free; pass them on as ${ports.NAME}
  http: 30000
port_stride: 10         # each replica's ports are this much higher
replicas: 1             # a count, or replicas.NAME.KEY=VALUE; each replica gets `gpus` GPUs
replica: 0              # set by mltrace: use it as ${replica}
first_gpu: 0            # set by mltrace: how many GPUs the earlier replicas have taken
scenario: null          # a label for what a replica serves: use it as ${scenario}
stop:
  target: main
  grace_s: 60
