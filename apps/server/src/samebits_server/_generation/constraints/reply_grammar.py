"""The grammar of a whole reply: any reasoning, and then an answer in a given format or tool calls."""

from samebits_chat_templates import Chat, ChatError, ChatTemplate, Prompt

from .call_grammar import CallGrammar
from .lark import Rules, literal, marker
from .output_format import OutputFormat
from .regexes import ANY_TEXT


def reply_grammar(output: OutputFormat | None, conversation: tuple[Chat, Prompt] | None, template: ChatTemplate) -> str:
    """`output` is None if a call is forced. With a format and tools, the reply is either the one or calls."""
    rules = Rules()
    answers = [output.expression(rules)] if output else []
    if conversation is None:
        return rules.grammar(answers[0])
    chat, prompt = conversation
    if chat.callable_tools and template.syntax.calls:
        parallel = chat.parallel_calls and not chat.forced_tool
        if calls := CallGrammar(template, rules).forced_calls(chat.callable_tools, parallel=parallel):
            answers.append(calls)
    if not answers:
        raise ChatError("a call is forced, but no arguments fit the schema of any tool that may be called", "tools")
    return rules.grammar(f"{_reasoning(prompt, template, rules)} ({' | '.join(answers)})")


def may_reason(prompt: Prompt, template: ChatTemplate) -> bool:
    """False if the model has no reasoning, or if the prompt has closed it."""
    closing = template.syntax.reasoning_close
    return closing is not None and not prompt.text.rstrip().endswith(closing)


def _reasoning(prompt: Prompt, template: ChatTemplate, rules: Rules) -> str:
    opening, closing = template.syntax.reasoning_open, template.syntax.reasoning_close
    if opening is None or closing is None or not may_reason(prompt, template):
        return ""
    added_tokens = template.tokenizer.added_tokens
    if closing in added_tokens:
        rest = f"/(?s:.+)/? {marker(closing, added_tokens)}"
    else:
        rest = rules.rule(f"/{ANY_TEXT}/ {literal(closing)}", "[lazy]")
    rest += r' "\n\n"'
    return rest if prompt.reasoning_open else f"({marker(opening, added_tokens)} {rest})?"
