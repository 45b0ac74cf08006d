"""Vertex AI's lists and its empty traffic split, through Google's own clients."""

import pytest
from google.api_core import exceptions
from google.cloud import aiplatform_v1 as v1
from google.oauth2.credentials import Credentials
from managed import managed, model

PARENT = "projects/p/locations/l"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("vertex")) as server:
        key = server.api.create_key("k", manage=True)["key"]
        server.client.headers["authorization"] = f"Bearer {key}"
        server.models, server.endpoints = (
            kind(transport="rest", credentials=Credentials(key), client_options={"api_endpoint": server.url})
            for kind in (v1.ModelServiceClient, v1.EndpointServiceClient)
        )
        yield server


def test_a_list_is_ordered_filtered_and_paged(server):
    for name, team in (("b", "x"), ("c AND d", "y"), ("a", "x"), ("e", "x")):
        given = {"display_name": name, "artifact_uri": "https://h/m?sig=SECRET", "labels": {"team": team}}
        server.models.upload_model(parent=PARENT, model=given)

    def listed(**request):
        return server.models.list_models({"parent": PARENT, **request})

    def names(**request):
        return [each.display_name for each in listed(**request)]

    assert names(order_by="create_time desc") == ["e", "a", "c AND d", "b"]
    assert names(order_by="display_name, update_time desc", page_size=3) == ["a", "b", "c AND d", "e"]
    assert names(filter='display_name="c AND d"') == ["c AND d"]
    assert names(filter="labels.team=x AND display_name!=a") == ["b", "e"]
    for refused in (
        {"order_by": "size"},
        {"filter": "display_name=a OR display_name=b"},
        {"page_token": "1"},
    ):
        with pytest.raises(exceptions.BadRequest):
            listed(**refused)
    assert [each.artifact_uri for each in listed(page_size=1).models] == ["https://h/m?[key]"]
    for each in listed(page_size=1, order_by="display_name desc"):  # None is skipped for those that go.
        server.models.delete_model(name=each.name)
    assert names() == []


def test_an_empty_split_stops_all_traffic_until_another_is_given(server, tmp_path):
    server.api.deploy("e", model(tmp_path, "x + 1"))
    name = f"{PARENT}/endpoints/e"

    def split(given):
        endpoint = server.endpoints.update_endpoint(
            endpoint={"name": name, "traffic_split": given}, update_mask={"paths": ["traffic_split"]}
        )
        assert (dict(endpoint.traffic_split), [each.id for each in endpoint.deployed_models]) == (
            given,
            ["1"],
        )
        return [
            server.post(path=path, json={"instances": [1]}) for path in (f"/v1/{name}:predict", "/predict/e")
        ]

    assert [each.status_code for each in split({})] == [400, 404]
    assert [each.json()["predictions"] for each in split({"1": 100})] == [[2], [2]]
    split({})
    server.endpoints.undeploy_model(endpoint=name, deployed_model_id="1")
    assert not server.endpoints.get_endpoint(name=name).deployed_models
