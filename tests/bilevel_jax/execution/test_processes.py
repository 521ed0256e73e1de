import jax
import pytest

from bilevel_jax.execution import processes

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_ON_NODE": "4"}
FIRST_OF_ONE = {"SLURM_GTIDS": "3", "SLURM_LOCALID": "0"}
SECOND_OF_TWO = {"SLURM_GTIDS": "2,3", "SLURM_LOCALID": "1"}
BOUND_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (FOUR_GPUS | FIRST_OF_ONE, [0, 1, 2, 3]),
        (FOUR_GPUS | SECOND_OF_TWO, [2, 3]),
        (FOUR_GPUS | {"SLURM_GTIDS": "0,1,2,3", "SLURM_LOCALID": "2"}, [2]),
        (FOUR_GPUS | {"SLURM_GTIDS": "0,1,2", "SLURM_LOCALID": "0"}, [0]),  # Shares are equal.
        (FOUR_GPUS | SECOND_OF_TWO | BOUND_GPUS, [0, 1]),
        (SECOND_OF_TWO | BOUND_GPUS | {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        (FOUR_GPUS | SECOND_OF_TWO | {"SLURM_GPUS_PER_TASK": "2"}, [2, 3]),  # --gpu-bind=none
        (SECOND_OF_TWO | {"SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        (FOUR_GPUS | SECOND_OF_TWO | {"JAX_LOCAL_DEVICE_IDS": "0"}, None),
        (SECOND_OF_TWO, None),
        (FOUR_GPUS, None),
    ],
)
def test_a_slurm_task_gets_its_share_of_the_gpus(variables, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(processes.os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments: calls.append(arguments))
    processes.connect_processes(None, None, None)
    monkeypatch.undo()
    assert calls == [(None, None, None, expected)]
