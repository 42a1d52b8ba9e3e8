"""What Ray's provider for each cloud imports. This module needs neither Ray nor an SDK."""

REQUIREMENTS = {
    "aws": ("boto3",),
    "gcp": ("google-api-python-client", "google-auth-httplib2", "cryptography"),
    "azure": (
        "azure-cli-core",  # where the file names no subscription
        "azure-common",
        "azure-identity",
        "azure-mgmt-compute",
        "azure-mgmt-network",
        "azure-mgmt-resource",
        "azure-mgmt-resource-deployments",
        "cryptography",
    ),
    "aliyun": ("aliyun-python-sdk-core", "aliyun-python-sdk-ecs"),
    "vsphere": ("kubernetes", "cryptography"),
    "local": ("requests",),
}


def requirements(kind: str) -> list[str]:
    """For pip, beside Raytide itself. Only its user knows what an `external` class needs."""
    return list(REQUIREMENTS.get(kind, ()))
