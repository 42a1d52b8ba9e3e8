"""The errors that Raytide raises on purpose. Each message is written for the user."""


class RaytideError(Exception):
    """Something went wrong that the message explains."""


class UsageError(RaytideError):
    """The input or this machine's set-up is at fault. Nothing was started or changed."""


class ConfigError(UsageError):
    """A file is missing or wrong. The message names the file, the line and the fix."""


class ClusterError(RaytideError):
    """A cluster failed to start, stop or answer."""


class JobStartupFailed(ClusterError):
    """A job's cluster never came up, or would not take the job."""


class JobStartupTimeout(JobStartupFailed):
    """A job's command had not begun when its start-up timeout passed."""


class CommandTimeout(RaytideError):
    """A job's command ran past its timeout, and was stopped."""
