"""The files that describe a cluster on AWS, and a job on Kubernetes."""

import json
from pathlib import Path

import pytest
import yaml

from raydata.core.config.base import read_config
from raydata.kinds.registry import KINDS, kind_of

ROOT = Path(__file__).parents[2]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())


def test_the_cluster_config_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(prepare_config(config))
    types = config["available_node_types"]
    assert types[config["head_node_type"]]["resources"]["CPU"] == 0
    assert types["decoders"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert "AUTH_MODE" not in json.dumps(config)


def test_there_is_a_valid_job_config_for_every_kind():
    configs = [read_config(path) for path in ROOT.glob("jobs/configs/*.yaml")]
    assert sorted(raw.build(kind_of(raw).config_type).kind for raw in configs) == sorted(KINDS)
    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())
    named = [word for word in job["spec"]["entrypoint"].split() if word.startswith("/raydata/")]
    assert [(ROOT / word.removeprefix("/raydata/")).exists() for word in named] == [True, True]


def test_both_clusters_run_the_ray_that_the_constraints_install():
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    job = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert job["rayVersion"] == pins["ray"]
    assert job["authOptions"] == {"mode": "token"}
    assert CLUSTER["docker"]["head_image"].startswith(f"rayproject/ray:{pins['ray']}-")
    assert "boto3" in pins
    assert "boto3" in CLUSTER["setup_commands"][0].split()


@pytest.mark.slow
def test_the_heads_role_may_give_the_workers_theirs():
    import boto3
    from moto import mock_aws

    nodes = {
        name: node_type["node_config"]
        for name, node_type in CLUSTER["available_node_types"].items()
    }
    assert all(node["ImageId"] for node in nodes.values())
    with mock_aws():
        boto3.client("cloudformation", "us-west-2").create_stack(
            StackName="raydata",
            TemplateBody=(ROOT / "jobs/aws-roles.yaml").read_text(),
            Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "my-bucket"}],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        iam = boto3.resource("iam")
        # This server names a profile after its resource, so the names are read from the template.
        resources = yaml.safe_load((ROOT / "jobs/aws-roles.yaml").read_text())["Resources"]
        stack = boto3.resource("cloudformation", "us-west-2").Stack("raydata")
        roles = {
            properties["InstanceProfileName"]: iam.Role(
                stack.Resource(properties["Roles"][0]["Ref"]).physical_resource_id
            )
            for properties in (resource["Properties"] for resource in resources.values())
            if "InstanceProfileName" in properties
        }
        head = roles[nodes.pop("head")["IamInstanceProfile"]["Name"]]
        statements = [
            s
            for policy in head.policies.all()
            for s in yaml.safe_load(policy.policy_document)["Statement"]
        ]
        passed = {s["Resource"] for s in statements if s["Action"] == "iam:PassRole"}
        assert {roles[node["IamInstanceProfile"]["Name"]].arn for node in nodes.values()} == passed
