"""Which batch norms `convert` replaces."""

import numpy as np
import pytest

from bwref._tools.choosing import choose
from tests.ref.tools.chain import Chain, Dropout, Norm

pytestmark = pytest.mark.filterwarnings("error")


def chosen(chain, selection=None, *, keeps_predictions=False):
    return list(choose(chain, selection, keeps_predictions=keeps_predictions))


@pytest.fixture
def chain():
    return Chain(first=Norm(2), act=np.tanh, white=Norm(2, "zca"), last=Norm(2, epsilon=0.5))


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, ["first", "last"]),
        ("last", ["last"]),
        (["last", "first", "last"], ["first", "last"]),
        (lambda norm: norm.settings.epsilon < 0.1, ["first"]),
    ],
)
def test_by_names_or_by_a_predicate(chain, selection, expected):
    assert chosen(chain, selection) == expected


@pytest.mark.parametrize(
    ("selection", "error", "message"),
    [
        (["lsat"], ValueError, "'lsat', which the model lacks. The nearest are 'last'"),
        ("act", ValueError, "'act', which is a Layer, not a batch norm"),
        ("white", ValueError, "not a batch norm"),
        ([], ValueError, "`layers` chooses none of 'first', 'last'"),
        (lambda norm: False, ValueError, "chooses none"),
        ([3], TypeError, "names of layers. Received: 3"),
        (Norm(2), TypeError, "names of layers"),
    ],
)
def test_a_wrong_choice_is_explained(chain, selection, error, message):
    with pytest.raises(error, match=message):
        chosen(chain, selection)


def test_a_frozen_norm_stays_unless_it_is_named_or_the_predictions_are_kept(chain):
    chain.layers["first"].frozen = True
    with pytest.warns(UserWarning, match="^'first' stay batch norms: they are frozen"):
        assert chosen(chain) == ["last"]
    assert chosen(chain, "first") == ["first"]
    assert chosen(chain, keeps_predictions=True) == ["first", "last"]


def test_the_noise_of_dropout_reaches_as_far_as_the_next_weights():
    chain = Chain(before=Norm(2), drop=Dropout(), act=np.tanh, harmed=Norm(2), later=Norm(2))
    with pytest.warns(UserWarning, match="^'harmed' stay batch norms: .* after dropout"):
        assert chosen(chain, keeps_predictions=True) == ["before", "later"]
    assert chosen(chain, "harmed") == ["harmed"]


def test_ends_are_the_first_and_the_last_unless_whitening_would_harm_them():
    chain = Chain(white=Norm(2, "zca"), a=Norm(2), b=Norm(2), c=Norm(2))
    assert chosen(chain, "ends") == ["a", "c"]
    chain.layers["a"].frozen = True
    with pytest.warns(UserWarning, match="^'a' stay batch norms: they are frozen"):
        assert chosen(chain, "ends") == ["c"]
    assert chosen(Chain(only=Norm(2)), "ends") == ["only"]
    assert chosen(Chain(a=Norm(2), ends=Norm(2), c=Norm(2)), "ends") == ["ends"]


def test_only_a_chosen_norm_must_be_replaceable():
    chain = Chain(plain=Norm(2), odd=type("Odd", (Norm,), {})(2))
    with pytest.raises(ValueError, match=r"'odd' \(Odd\) is of a subclass. Leave it out"):
        chosen(chain)
    assert chosen(chain, "plain") == ["plain"]
    with pytest.raises(ValueError, match="The chain has no batch norm"):
        chosen(Chain(white=Norm(2, "zca")))
