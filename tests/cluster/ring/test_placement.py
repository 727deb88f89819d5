from collections import Counter

from pubsub_udp.cluster.ring.placement import ConsistentHash
from pubsub_udp.wire.ring import RingMember

TOPICS = [f"sensors/{number}/temp" for number in range(10_000)]


def placement(size):
    return ConsistentHash([RingMember(f"b{number}", number, "", 0, False) for number in range(size)], 3)


def test_the_busiest_of_50_members_owns_at_most_1_3_times_the_mean():
    assert max(Counter(map(placement(50).owner, TOPICS)).values()) <= 1.3 * len(TOPICS) / 50


def test_a_51st_member_takes_about_its_share_and_nothing_else_moves():
    before, after = placement(50), placement(51)
    moved = [after.owner(topic).name for topic in TOPICS if after.owner(topic) != before.owner(topic)]
    assert set(moved) == {"b50"}
    assert 0.75 <= len(moved) * 51 / len(TOPICS) <= 1.25


def test_the_next_owner_of_a_topic_is_its_first_follower():
    before, after = placement(5), placement(4)
    for topic in TOPICS[:500]:
        survivors = [member for member in before.replicas(topic) if member.name != "b4"]
        assert len(set(before.replicas(topic))) == 3
        assert after.replicas(topic)[: len(survivors)] == survivors
