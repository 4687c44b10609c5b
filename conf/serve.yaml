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
  host: 127.0.0.1       # pass it on as ${server.host}
  health: /health       # polled until it answers 2xx
  start_timeout_s: 1800
  port_span: 1          # how many ports the server takes from ports.http up
client:
  command: null         # a line or a list; by default a small built-in driver
  api: null             # the driver's API: completions, chat, video or attention
  args: {}              # the client's flags, written like args
  env: {}               # added to env
  timeout_s: null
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
