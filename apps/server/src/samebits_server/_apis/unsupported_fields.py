"""Refuses the fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp that ask for what this server cannot do.

Clients send many of them switched off, which is accepted. Fields that agents send in every request are not here,
since a refusal would make the agent unusable: those are logged instead, by `ignored_fields`.
"""

from collections.abc import Collection, Mapping

from samebits_chat_templates import ChatTemplate, Field

_SAMPLERS = "sample with temperature, top_p, top_k and min_p"
_TEXT_ONLY = "send text or token ids, and images in the messages of a chat or in the `image_data` of /generate"
_HOSTED = "this server runs no tools; describe them in `tools` and run them in the client"
_SCORES = "ask for the likeliest tokens, or score a prompt that ends in the token"
_ADAPTER = "load the adapter, and give its name as `model`"
_STATELESS = "nothing is stored here; send the whole conversation"

# Each field's advice, and the values that switch it off, beside null and an empty string or list.
_Refusals = Mapping[str, tuple[str, tuple[object, ...]]]
_UNSUPPORTED: _Refusals = {
    "use_beam_search": ("sample several choices with `n` or `best_of`", (False,)),
    "mirostat": (_SAMPLERS, (0,)),
    "typical_p": (_SAMPLERS, (1,)),
    "tfs_z": (_SAMPLERS, (1,)),
    "top_a": (_SAMPLERS, (0,)),
    "top_n_sigma": (_SAMPLERS, (-1, 0)),
    "xtc_probability": (_SAMPLERS, (0,)),
    "dynatemp_range": (_SAMPLERS, (0,)),
    "dry_multiplier": ("use repetition_penalty or presence_penalty", (0,)),
    "repetition_detection": ("limit the output with max_tokens", ({},)),
    "logits_processors": ("use logit_bias or a structured output", ()),
    "custom_logit_processor": ("use logit_bias or a structured output", ()),
    "stop_regex": ("give the strings in `stop`", ()),
    "logprob_token_ids": (_SCORES, ()),
    "return_hidden_states": ("only tokens and their log-probabilities are returned", (False,)),
    "lora": (_ADAPTER, ()),
    "lora_path": (_ADAPTER, ()),
    "prompt_embeds": (_TEXT_ONLY, ()),
    "input_embeds": (_TEXT_ONLY, ()),
    "image_data": (_TEXT_ONLY, ()),
    "video_data": (_TEXT_ONLY, ()),
    "audio_data": (_TEXT_ONLY, ()),
    "suffix": ("write the model's own fill-in-the-middle tokens in the prompt", ()),
    "audio": ("this model writes only text", ()),
    "functions": ("use tools", ()),
    "function_call": ("use tool_choice", ("auto", "none")),
    "moderation": ("this server moderates nothing", ()),
    "web_search_options": (_HOSTED, ()),
    "mcp_servers": (_HOSTED, ()),
    "container": (_HOSTED, ()),
    "compaction": ("ask the model for a summary instead", ()),
    "thread": (_STATELESS, ({"type": "create"},)),
    "previous_input_messages": (_STATELESS, ()),
    "background": ("no response is stored, so none could be fetched later", (False,)),
}
# Elsewhere these names mean other things, such as a thinking budget in `custom_params`.
_UNSUPPORTED_FOR_TRAINERS: _Refusals = {
    "token_ids_logprob": (_SCORES, ()),
    "return_routed_experts": ("a trainer that uses samebits_training picks the same experts", (False,)),
    "custom_params": ("no custom logit processor runs here, and the tokens that top_p keeps are not listed", ({},)),
    "features": (_TEXT_ONLY, ()),
    "chat_constraints": ("a chat's formats, tool grammars and thinking budget need its own route", (False,)),
    "content_parts": (_TEXT_ONLY, ()),
}


def refuse_unsupported(body: Field, supported: Collection[str] = ()) -> None:
    _refuse(body, _UNSUPPORTED, supported)
    if any(modality != "text" for modality in body["modalities"].texts()):
        raise body["modalities"].error("may only be text")


def read_sampling_params(body: Field) -> Field:
    """For the routes that take token ids, which refuse more fields, in the body and in this object."""
    parameters = body["sampling_params"]
    refuse_unsupported(parameters)
    for fields in (body, parameters):
        _refuse(fields, _UNSUPPORTED_FOR_TRAINERS)
    return parameters


def _refuse(body: Field, refusals: _Refusals, supported: Collection[str] = ()) -> None:
    for name, (advice, off) in refusals.items():
        if name not in supported and body[name].value not in (None, "", [], *off):
            raise body[name].error(f"is not supported; {advice}")


def check_template_fields(body: Field, template: ChatTemplate) -> None:
    """A template is code, so a request cannot bring its own."""
    source = template.source or ""
    if (wanted := body["chat_template"].optional_text()) and wanted.strip() != source.strip():
        raise body["chat_template"].error("differs from the server's template; start the server with --chat-template")
    if body["documents"].value and "documents" not in source:
        raise body["documents"].error("are not printed by this model's chat template; put them in a message")
