"""Ray's Jobs API, which is plain HTTP on the dashboard's port."""

import http.client
import json
from dataclasses import dataclass
from typing import Any

from raytide.errors import ClusterError
from raytide.raylink.access import Access

TIMEOUT_S = 30.0
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


class JobUnknownError(ClusterError):
    """The head answers, and has no such job."""


@dataclass(frozen=True, slots=True)
class JobInfo:
    status: str
    exit_code: int | None
    message: str

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class JobsApi:
    def __init__(self, access: Access) -> None:
        self._access = access

    def submit(self, job_id: str, entrypoint: str) -> None:
        """Safe to repeat."""
        body = {"submission_id": job_id, "entrypoint": entrypoint}
        status, text = self._request("POST", "/api/jobs/", body)
        if status != 200 and "already exists" not in text:
            raise ClusterError(f"Ray did not take the job (HTTP {status}): {text[-300:]}")

    def info(self, job_id: str) -> JobInfo:
        status, text = self._request("GET", f"/api/jobs/{job_id}")
        if status == 404:
            raise JobUnknownError("the head restarted and the job was lost with it")
        if status != 200:
            raise ClusterError(f"Ray's Jobs API answered HTTP {status}")
        info = json.loads(text)
        return JobInfo(info["status"], info.get("driver_exit_code"), info.get("message") or "")

    def stop(self, job_id: str) -> None:
        self._request("POST", f"/api/jobs/{job_id}/stop")

    def _request(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        # http.client follows no proxy settings and no redirects, so the token goes nowhere else.
        connection = http.client.HTTPConnection(self._access.address, timeout=TIMEOUT_S)
        # Older dashboards fail on a request that names no user agent.
        headers = {"content-type": "application/json", "user-agent": "raytide"}
        headers |= self._access.authorization
        try:
            connection.request(method, path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise ClusterError(f"Ray's Jobs API does not answer: {error}") from None
        finally:
            connection.close()
