"""POST /inference/v1/generate: vLLM's route for trainers, which takes token ids and gives token ids.

A token is named in both of the ways that vLLM has had: `"token": "token_id:N"` and `"token_id": N`.
"""

from collections.abc import Sequence

import attrs

from samebits_chat_templates import Field
from samebits_engine import Token

from .._generation.generation import ChoiceUpdate
from .._generation.output_processor import Choice
from .._generation.request import GenerationRequest
from .._generation.sampling_params import read_max_tokens
from .._http.responses import Json, lazy_list
from .._limits import NAME_CHARACTERS, check_limit
from .handler import token_ids
from .openai_common import OpenAIHandler
from .unsupported_fields import read_sampling_params


class TokenGenerateHandler(OpenAIHandler):
    id_prefix = "generate-tokens-"
    response_object, chunk_object = "generation", "generation.chunk"

    def parse_request(self, body: Field) -> GenerationRequest:
        parameters = read_sampling_params(body)
        check_limit("the length of the id", len(self.client_id or ""), NAME_CHARACTERS, param="request_id")
        score = self.read_prompt_logprobs(parameters)
        self.wants_logprobs = parameters["logprobs"].given
        sampling = self.service.sampling.read(
            parameters,
            max_tokens=read_max_tokens(parameters, "max_tokens"),
            n=parameters["n"].optional_integer(),
            top_logprobs=self.read_alternatives(parameters["logprobs"]),
        )
        self.logprobs = attrs.evolve(self.logprobs, ids_as_names=True, with_ids=True)
        self._prompt_sent = False
        prompt = body["token_ids"]
        return self.service.prepare_prompts(
            [prompt.integers()], sampling, body, score=score, field=prompt, parameters=parameters
        )

    def envelope(self, kind: str) -> Json:
        return super().envelope(kind) | {"request_id": self.client_id or self.id}

    def full_response(self) -> Json:
        return super().full_response() | self.prompt_fields(self.generation.choices[0])

    def response_choices(self) -> object:
        return lazy_list(lambda choice: self._choice(choice, choice.tokens), self.generation.choices, batch=1)

    def chunk_choice(self, update: ChoiceUpdate) -> Json | None:
        return None if update.first else self._choice(update.choice, [update.token] if update.token else [])

    def chunk_fields(self, update: ChoiceUpdate) -> Json:
        fields = {} if self._prompt_sent else self.prompt_fields(update.choice)
        self._prompt_sent = True
        return super().chunk_fields(update) | fields

    def _choice(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        logprobs = {"content": self.logprobs.entries(tokens)} if self.wants_logprobs else None
        return self.choice_fields(choice, tokens) | {"token_ids": token_ids(tokens), "logprobs": logprobs}
