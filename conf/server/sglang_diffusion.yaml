# @package _global_
# sglang's diffusion server. SIGINT lets its workers finish; after SIGTERM they are killed.
paths:
  model: ???
  sglang: sglang
server:
  command: ["${paths.sglang}", serve]
  port_span: 2          # its broker listens on the next port
ports:
  master: 33000
  scheduler: 34000
args:
  model-path: ${paths.model}
  host: ${server.host}
  port: ${ports.http}
  master-port: ${ports.master}
  scheduler-port: ${ports.scheduler}
  strict-ports: []      # otherwise it moves to another port unasked
  output-path: "@OUT@"  # it refuses a perf_dump_path outside this folder
stop:
  signals: [INT]
client:
  api: video
