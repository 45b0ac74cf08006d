"""Sends a request to the endpoint that its path or its body names, or else to the only one that suits it."""

import dataclasses
from collections.abc import Callable

from haizen.core.errors import BadInput, HaizenError, MethodNotAllowed, NotFound, NotReady
from haizen.core.messages import Headers, Request, Result, Target
from haizen.core.predictor import Description
from haizen.protocols.model_apis.common import Capability
from haizen.protocols.model_apis.front.scanning import model_in
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.endpoint import Endpoint
from haizen.server.scheduler.server import Server
from haizen.server.transport.bodies import BodyReader
from haizen.server.transport.calls import Answer, HttpCall, Routes
from haizen.server.transport.routing import Route


@dataclasses.dataclass(frozen=True)
class Api:
    """Makes the routes of one API, all of whose errors have the form that `form_of` gives."""

    server: Server
    form_of: Callable[[HaizenError], Result]

    def route(self, path: str, answer: Answer) -> Route:
        """Returns a route for every method, so that a 405 has the API's form too."""
        return Routes(BodyReader(self.server.limits), self.form_of)("*", path, answer)

    def only(self, method: str, answer: Answer) -> Answer:
        async def checked(call: HttpCall) -> Result:
            if call.method == method:
                return await answer(call)
            refusal = self.form_of(MethodNotAllowed(f"{call.path[:200]} takes {method}, not {call.method}"))
            refusal.headers.append((b"allow", method.encode()))
            return refusal

        return checked

    def beside(self, route: Route, is_its_client: Callable[[Headers], bool], answer: Answer) -> Route:
        """Returns another protocol's route, on whose path this API's own clients get `answer` to a GET."""
        own, others = self.route(route.path, self.only("GET", answer)), route.for_client

        def for_client(headers: Headers) -> Route | None:
            return own if is_its_client(headers) else others(headers) if others else None

        return dataclasses.replace(route, for_client=for_client)

    def post(self, path: str, capability: Capability, codec: str, method: str) -> Route:
        async def answer(call: HttpCall) -> Result:
            return await self.ask(call, capability, codec, method)

        return self.route(path, self.only("POST", answer))

    async def ask(self, call: HttpCall, capability: Capability | None, codec: str, method: str) -> Result:
        """Asks the model that the route's {name} gives. A route with no such part needs a `capability`."""
        name = call.parts.get("name") or await model_in(await call.checked_body())
        endpoint = self.the_only_one(capability) if capability and not name else self.server.endpoint(name)

        def request(body: bytes, deployment: Deployment) -> Request:
            if call.query and deployment.description:
                _refuse_parameters_in_the_query(call, deployment.description)
            target = Target(name or endpoint.name, deployment.number, method, deployment.limits.body_bytes)
            return Request(body, call.headers, target.packed(), codec)

        return await call.ask(endpoint, endpoint.choose, request)

    def the_only_one(self, capability: Capability) -> Endpoint:
        """Returns the endpoint for a request that names none, among those that its key may call."""
        visible = self.server.visible()
        if len(visible) == 1:
            return next(iter(visible.values()))
        described = {name: each.deployment.description for name, each in visible.items()}
        suited = [
            name for name, description in described.items() if description and capability.suits(description)
        ]
        if (main := self.server.main) in suited:
            return visible[main]
        advice = 'name one with "model" in the body, or in the path as /hf/NAME'
        if suited[1:]:
            problem = f"several models can {capability.action}, so {advice}: {', '.join(suited)}"
            raise BadInput(problem).at_key("model")
        # A model that the server starts with may suit too, so no other answers in its place. A model that is
        # added later must not stop the present ones from answering while it is prepared.
        waiting = [name for name, description in described.items() if not description]
        if waiting := [name for name in waiting if not suited or name == main or visible[name].is_awaited]:
            raise NotReady(f"{waiting[0]} is still being prepared; wait for it, or {advice}")
        if not suited:
            names = ", ".join(visible) or "none"
            raise NotFound(f"no model here can {capability.action}; the models are: {names}")
        return visible[suited[0]]


def _refuse_parameters_in_the_query(call: HttpCall, description: Description) -> None:
    """/predict would honour these. Other names are left alone, since gateways add their own."""
    known = {each.name for signature in description.signatures for each in signature.schema.parameters}
    known |= {each.name for each in description.signatures[0].parameters}
    if name := min(known & call.parameters.keys(), default=None):
        raise BadInput(f"this route reads no query string, so give {name} in the body").at_key(name)
