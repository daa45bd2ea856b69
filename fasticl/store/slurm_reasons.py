"""Tells which of Slurm's reasons for a pending job will not clear by themselves.

The names are those of Slurm's page "Job Reason Codes". A reason that is not listed here is waited for. That includes
limits that other jobs use up (per user, per account or per group), and nodes or partitions that are down.
"""

_HELD = """
    JobHeldAdmin JobHeldUser JobHoldMaxRequeue BurstBufferOperation
"""
_INVALID_REQUEST = """
    AccountNotAllowed InvalidAccount InvalidQOS QOSNotAllowed BadConstraints DependencyNeverSatisfied
    ReservationDeleted ReservationInvalid PartitionConfig PartitionTimeLimit MaxMemPerLimit
"""
_ABOVE_A_JOBS_MAXIMUM = """
    AssocMaxBBPerJob AssocMaxBBPerNode AssocMaxBBMinutesPerJob
    AssocMaxBillingPerJob AssocMaxBillingPerNode AssocMaxBillingMinutesPerJob
    AssocMaxCpuPerJobLimit AssocMaxCpuPerNode AssocMaxCpuMinutesPerJobLimit
    AssocMaxEnergyPerJob AssocMaxEnergyPerNode AssocMaxEnergyMinutesPerJob
    AssocMaxGRESPerJob AssocMaxGRESPerNode AssocMaxGRESMinutesPerJob
    AssocMaxLicensePerJob AssocMaxLicenseMinutesPerJob
    AssocMaxMemPerJob AssocMaxMemPerNode AssocMaxMemMinutesPerJob
    AssocMaxNodePerJobLimit AssocMaxNodeMinutesPerJob
    AssocMaxUnknownPerJob AssocMaxUnknownPerNode AssocMaxUnknownMinutesPerJob
    AssocMaxWallDurationPerJobLimit
    QOSMaxBBPerJob QOSMaxBBPerNode QOSMaxBBMinutesPerJob
    QOSMaxBillingPerJob QOSMaxBillingPerNode QOSMaxBillingMinutesPerJob
    QOSMaxCpuPerJobLimit QOSMaxCpuPerNode QOSMaxCpuMinutesPerJobLimit
    QOSMaxEnergyPerJob QOSMaxEnergyPerNode QOSMaxEnergyMinutesPerJob
    QOSMaxGRESPerJob QOSMaxGRESPerNode QOSMaxGRESMinutesPerJob
    QOSMaxLicensePerJob QOSMaxLicenseMinutesPerJob
    QOSMaxMemoryPerJob QOSMaxMemoryPerNode QOSMaxMemoryMinutesPerJob
    QOSMaxNodePerJobLimit QOSMaxNodeMinutesPerJob
    QOSMaxUnknownPerJob QOSMaxUnknownPerNode QOSMaxUnknownMinutesPerJob
    QOSMaxWallDurationPerJobLimit
"""
_BELOW_A_JOBS_MINIMUM = """
    QOSMinBB QOSMinBilling QOSMinCpuNotSatisfied QOSMinEnergy QOSMinGRES QOSMinLicense QOSMinMemory QOSMinNode
    QOSMinUnknown
"""
_NAMES = frozenset((_HELD + _INVALID_REQUEST + _ABOVE_A_JOBS_MAXIMUM + _BELOW_A_JOBS_MINIMUM).split())
# For some reasons, squeue prints the controller's description in place of the name.
_DESCRIPTION_STARTS = (
    "Job's account not permitted",
    "Job's account not known",
    "Job's QOS not permitted",
    "Job's QOS not known",
    "job requeued in held state",
)
_DESCRIPTION_END = " requeued held"  # as in "launch failed requeued held"


def is_permanent(reason: str) -> bool:
    """Whether a job that is pending for this reason waits until someone releases it or changes its request."""
    return reason in _NAMES or reason.startswith(_DESCRIPTION_STARTS) or reason.endswith(_DESCRIPTION_END)
