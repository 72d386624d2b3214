import random

import pytest

from broker.listeners.amqp.errors import AmqpError
from broker.listeners.amqp.tags import DeliveryTags
from broker.ranges import Ranges


def settle(tags, *spans):
    taken = Ranges()
    tags.take(list(spans), taken)
    return {owner: list(numbers) for owner, numbers in tags.redeem(taken).items()}


@pytest.mark.parametrize("seed", range(10))
def test_tags_agree_with_a_dictionary(seed):
    chance, tags, model = random.Random(seed), DeliveryTags(), {}
    next_number = {"a": 100, "b": 5000}
    for _ in range(300):
        owner, count = chance.choice("ab"), chance.randint(1, 5)
        if chance.random() < 0.1:
            tags.skip(count)
        elif not model or chance.random() < 0.5:
            number = next_number[owner] + chance.choice([0, 0, 3])
            first = tags.issue(owner, number, count)
            model |= {first + step: (owner, number + step) for step in range(count)}
            next_number[owner] = number + count
        else:
            tag, multiple = chance.choice(list(model)), chance.random() < 0.2
            expected = {}
            for each in [t for t in model if t == tag or (multiple and t < tag)]:
                owner, number = model.pop(each)
                expected.setdefault(owner, []).append(number)
            assert settle(tags, (tag, tag + 1, multiple)) == expected
    assert sum(map(len, settle(tags, (0, 1, True)).values())) == len(model)
    assert not tags._runs


@pytest.mark.parametrize("span", [(0, 1, False), (2, 3, False), (2, 3, True), (9, 10, True)])
def test_an_unknown_or_settled_tag_is_refused(span):
    tags = DeliveryTags()
    tags.issue("a", 10, 3)
    settle(tags, (2, 3, False))
    with pytest.raises(AmqpError, match=f"unknown delivery tag {span[0]}"):
        settle(tags, span)


def test_the_tags_before_an_unknown_one_are_still_taken():
    tags, taken = DeliveryTags(), Ranges()
    tags.issue("a", 10, 3)
    with pytest.raises(AmqpError, match="unknown delivery tag 4"):
        tags.take([(2, 6, False)], taken)
    assert list(taken) == [2, 3]


def test_a_tag_handed_back_can_be_settled_again():
    tags, taken = DeliveryTags(), Ranges()
    tags.issue("a", 10, 2)
    tags.take([(2, 3, True)], taken)
    tags.hand_back(taken)
    assert settle(tags, (2, 3, False)) == {"a": [11]}
