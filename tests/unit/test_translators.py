"""A third party's kind, through the translation hooks."""

import asyncio
from unittest import mock

import pytest

from kthena import Kind, Plugin, SourceStatus, Translation, hookimpl
from kthena.client.client import ApiError
from kthena.controller.translation import TranslationReconciler
from kthena.plugins.instance import HookError
from kthena.plugins.registry import Registry
from kthena.plugins.translator import translators
from tests.support.specs import serving
from tests.unit.command_line import kthena

SOURCE = {"apiVersion": "example.com/v1", "kind": "Chatbot", "metadata": {"name": "bot"}, "spec": {"size": 3}}


class Chatbots(Plugin):
    translates = Kind("example.com/v1", "Chatbot", "chatbots")

    @hookimpl
    def translate(self, source):
        return Translation(
            spec=serving(replicas=source["spec"]["size"])["spec"], origins={"spec.replicas": "spec.size"}
        )


class Rival(Chatbots):
    pass


class Needy(Chatbots):
    image: str


def run(*arguments, cls="Chatbots", stdin=SOURCE):
    return kthena(*arguments, f"--plugin=bots={__name__}:{cls}", stdin=stdin)


def test_one_hook_is_enough_for_convert_and_for_the_rights():
    assert run("convert", "-", "-o", "json").json["items"] == [serving(name="bot", replicas=3)]
    assert run("convert", "-", stdin=SOURCE | {"spec": {"size": -1}}).errors[0].startswith("<stdin>:1: spec.size: ")
    assert "chatbots/status" in run("manifests", "--translate=bots").out
    assert "chatbots" not in run("manifests").out


def test_a_mistaken_choice_of_translators_is_explained():
    assert "did you mean 'leaderworkerset'?" in run("run", "--translate=leaderworkersets").err
    assert "no plugin 'preset' translates a kind" in run("manifests", "--translate=preset").err
    assert (
        "not in the controller's --allow-plugins" in run("run", "--translate=leaderworkerset", "--allow-plugins=").err
    )
    assert "must need no config" in run("convert", "-", cls="Needy").err
    assert "both translate chatbots.example.com" in run("convert", "-", f"--plugin=rival={__name__}:Rival").err


def test_a_dry_run_says_that_the_kind_is_not_served():
    [translator] = translators(Registry({"bots": Chatbots}), ["bots"])
    client = mock.Mock(list=mock.AsyncMock(side_effect=ApiError(404, "404 page not found")))

    [line] = asyncio.run(TranslationReconciler(client, mock.Mock(namespaces=()), translator, mock.Mock()).preview())

    assert "does not serve chatbots.example.com yet" in line


CALLS = {
    "translate": lambda translator: translator.translate(SOURCE),
    "translate_status": lambda translator: translator.status(SOURCE, serving()),
    "translate_references": lambda translator: translator.redirect(SOURCE, []),
}


@pytest.mark.parametrize(
    ("hook", "answer", "said"),
    [
        *((hook, lambda: {}["gpu"], "KeyError: 'gpu'") for hook in CALLS),
        *((hook, lambda: 1j, "returned complex, not ") for hook in CALLS),
        ("translate", lambda: Translation(spec={"a": 1j}), "TypeError"),
        ("translate", lambda: Translation(spec={}, labels={"a": 1}), "returned a Translation whose"),
        ("translate_status", lambda: SourceStatus(conditions=[{}]), "returned a SourceStatus whose"),
    ],
)
def test_a_crash_or_a_wrong_result_names_plugin_hook_and_cause(hook, answer, said):
    odd = type("Odd", (Chatbots,), {"__module__": __name__, hook: hookimpl(lambda self: answer())})
    [translator] = translators(Registry({"odd": odd}), ["odd"])

    with pytest.raises(HookError, match=f"plugin 'odd' failed in {hook}: {said}"):
        CALLS[hook](translator)
