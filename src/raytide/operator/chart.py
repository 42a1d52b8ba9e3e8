"""The installation as YAML, and as a Helm chart: `python -m raytide.operator.chart DIR`."""

import io
import json
import re
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from ruamel.yaml import YAML

from raytide.kube.names import RESOURCES, Json
from raytide.operator import install
from raytide.operator.install import Installation

NOTICE = "# Made by `make chart` from src/raytide/operator/install.py. Edit that.\n"
VALUES = """\
# Required: an image that was built from the Dockerfile.
image: ""
imagePullSecrets: []
# Manage only the release's namespace, and ask for no cluster-wide rights.
namespaced: false
# One leads, and the others stand by.
replicas: 2
"""


def as_yaml(objects: Iterable[Json]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump_all(json.loads(json.dumps(list(objects))), text)  # with no part shared, no aliases
    return text.getvalue()


def files() -> dict[str, str]:
    fills = {
        "NAMESPACE": "{{ .Release.Namespace }}",
        "IMAGE": '{{ required "Set image" .Values.image | quote }}',
        "REPLICAS": "{{ .Values.replicas }}",
        "RESOURCES": "{{ toJson .Values.resources }}",
        "SECRETS": "{{ toJson .Values.imagePullSecrets }}",
    }

    def template(namespaced: bool) -> str:
        setup = Installation(
            "_NAMESPACE", "_IMAGE", namespaced, "_REPLICAS", "_RESOURCES", "_SECRETS"
        )
        text = as_yaml(install.objects(setup))
        return re.sub(rf"(?<=[ -])_({'|'.join(fills)})\b", lambda found: fills[found[1]], text)

    about = {
        "apiVersion": "v2",
        "name": "raytide",
        "description": "A price-aware operator for Ray clusters and jobs",
        "version": version("raytide"),
    }
    either = f"{{{{ if .Values.namespaced }}}}\n{template(True)}{{{{ else }}}}\n{template(False)}"
    made = {
        "Chart.yaml": as_yaml([about]),
        "values.yaml": VALUES + as_yaml([{"resources": install.RESOURCES}]),
        "templates/operator.yaml": either + "{{ end }}\n",
        **{f"crds/{k.plural}.{k.group}.yaml": as_yaml([install.crd(k)]) for k in RESOURCES},
    }
    return {name: NOTICE + text for name, text in made.items()}


if __name__ == "__main__":
    for name, text in files().items():
        (file := Path(sys.argv[1]) / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
