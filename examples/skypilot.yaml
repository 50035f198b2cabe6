# Runs a program under torchrun on several nodes. From the repository's root:
#
#   sky launch examples/skypilot.yaml --cluster curv --num-nodes 4 --gpus L4:2
#   rsync -a curv:sky_workdir/runs .
#   sky down curv
#
# For your own script, add: --env PROGRAM="-m curv run train.py --epochs 1"
# Each node then keeps the logs and the report of its own ranks; the rsync above fetches the head's.
# See docs/distributed.md. This has not been tried on a cloud.

name: curv
num_nodes: 2
workdir: .

resources:
  cpus: 4+

envs:
  # What torchrun starts, split as a shell would. Empty means the experiment.
  PROGRAM: ""
  PORT: "29500"

setup: |
  set -e
  uv venv --python 3.11 --allow-existing .venv
  uv pip install --python .venv --editable .

run: |
  set -e
  export PATH="$PWD/.venv/bin:$PATH"
  head_address=$(head -n 1 <<< "$SKYPILOT_NODE_IPS")
  if [ "$SKYPILOT_NUM_GPUS_PER_NODE" -gt 0 ]; then
    device=cuda processes=$SKYPILOT_NUM_GPUS_PER_NODE
  else
    device=cpu processes=1
  fi
  # The experiment's ranks share each batch equally.
  batch_size=$((32 * SKYPILOT_NUM_NODES * processes))
  eval "set -- ${PROGRAM:-experiments/train_tiny.py --device $device --train_batch_size $batch_size}"
  torchrun --nnodes "$SKYPILOT_NUM_NODES" --node_rank "$SKYPILOT_NODE_RANK" --nproc_per_node "$processes" \
    --master_addr "$head_address" --master_port "$PORT" "$@"
