"""Which pending Slurm jobs are waited for, and which can never start."""

import ctypes
import re
from pathlib import Path

import pytest

from fasticl.store import slurm_reasons
from fasticl.store.jobs import JobState

NEVER_CLEAR = [
    *["InvalidAccount", "InvalidQOS", "QOSMinGRES", "PartitionConfig", "QOSNotAllowed", "MaxMemPerLimit"],
    *["QOSMaxGRESPerNode", "AssocMaxWallDurationPerJobLimit", "JobHeldUser", "ReservationDeleted"],
    "launch failed requeued held",
    "job requeued in held state",
    "Job's account not permitted to use this partition (gpu allows physics not biology)",
    "Job's QOS not known, so it can't use this partition (gpu allows long)",
]
CLEAR = [
    *["QOSUsageThreshold", "Priority", "Resources", "None", "BeginTime", "QOSMaxGRESPerUser", "AssocMaxJobsLimit"],
    *["AssocGrpGRESMinutes", "MaxGRESPerAccount", "PartitionDown", "Constraints", "AReasonOfALaterSlurm"],
    "ReqNodeNotAvail, UnavailableNodes:sheldon[1-4]",
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions",
]


@pytest.mark.parametrize("reason", NEVER_CLEAR + CLEAR)
def test_a_pending_job_is_stuck_only_if_its_reason_never_clears(reason):
    assert JobState("PENDING", reason).stuck == (reason in NEVER_CLEAR)
    assert not JobState("RUNNING", reason).stuck


def test_every_reason_that_the_installed_slurm_knows_is_classified():
    """The rule is stated here by the families of names, and in the product by the names themselves."""
    library = next(Path("/usr/lib").glob("*/slurm-wlm/libslurmfull.so"), None)
    if not (name_of := library and getattr(ctypes.CDLL(library), "slurm_job_reason_string", None)):
        pytest.skip("needs Debian's Slurm 22.05")
    name_of.restype = ctypes.c_char_p
    names = {name_of(number).decode() for number in range(300)}
    permanent = re.compile(
        r"(Assoc|QOS)Max.*Per(Job|Node)(Limit)?|QOSMin.*|Invalid.*|.*NotAllowed|JobH[eo]ld.*|Partition(Config|TimeLimit)"
        "|BadConstraints|DependencyNeverSatisfied|ReservationDeleted|MaxMemPerLimit|BurstBufferOperation"
    )
    assert set(filter(slurm_reasons.is_permanent, names)) == set(filter(permanent.fullmatch, names))
    assert slurm_reasons._NAMES - names == {"ReservationInvalid", "QOSMaxBBMinutesPerJob"}  # not in this release
