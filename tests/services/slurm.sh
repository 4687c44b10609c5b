#!/usr/bin/env bash
# A Slurm cluster on loopback, in the foreground: slurm.sh FOLDER FIRST_PORT. It takes three ports.
# Its two nodes are both this machine, and have two GPUs each that are only device names.
# Clients find it by SLURM_CONF=FOLDER/slurm.conf. Needs Debian's slurmctld, slurmd and munge.
set -euo pipefail
home=$1 port=$2 me=$(id -un) host=$(hostname -s)
export SLURM_CONF=$home/slurm.conf PATH=$PATH:/usr/sbin
mkdir -p "$home"/{state,n1,n2}

cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$me
SlurmdUser=$me
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=$((port + 1)) CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=$((port + 2)) CPUs=2 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
EOF
printf 'Name=gpu File=/dev/%s\n' full zero >"$home/gres.conf"

(umask 077 && head -c 1024 /dev/urandom >"$home/munge.key")
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
munged --foreground --force --socket="$home/munge.socket" --key-file="$home/munge.key" \
  --pid-file="$home/munge.pid" --seed-file="$home/munge.seed" &
until [ -S "$home/munge.socket" ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
wait -n
