# @package _global_
# sglang's LLM server. SIGTERM lets it drain; after SIGINT it kills its workers.
paths:
  model: ???
  sglang: sglang
server:
  command: ["${paths.sglang}", serve]
ports:
  nccl: 30005
args:
  model-type: llm
  model-path: ${paths.model}
  host: ${server.host}
  port: ${ports.http}
  nccl-port: ${ports.nccl}
env:
  # Otherwise each health check generates a token, and shifts ncu's count of launches.
  SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0
stop:
  signals: [TERM]
client:
  api: completions
