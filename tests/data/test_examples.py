"""The record of a sequence, and what tells its tokens apart."""

from dataclasses import replace

import numpy as np
import pytest
import xxhash

from trainer.batching.forest import lay_out
from trainer.batching.partition import Partitioning, partition
from trainer.data import store
from trainer.data.examples import Example, Group, Medium, Tokens, join
from trainer.data.fingerprints import Fingerprint

TEXT = Tokens(np.array([5, 6, 9, 9, 9, 7, 8]), np.arange(7) > 4)
CAT, DOG = (replace(TEXT, media=(Medium(2, 3, digest),)) for digest in (2**64 - 1, 12345))


def test_a_slice_and_a_join_carry_every_field():
    whole = replace(CAT, sampler_log_probabilities=-np.arange(7, dtype=np.float32), advantage=0.5, desirable=False)
    again = join(TEXT[:1], whole[1:5], whole[np.array([5, 6])])

    assert whole[1:].media == (Medium(1, 3, 2**64 - 1),) and not whole[5:].media
    assert (again.media, again.advantage, again.desirable) == (whole.media, 0.5, False)
    for name in ("ids", "trained", "sampler_log_probabilities", "token_keys"):
        assert getattr(again, name).tolist() == getattr(whole, name).tolist()


def test_an_image_is_never_cut():
    with pytest.raises(ValueError, match="goes through the medium"):
        CAT[:4]


@pytest.mark.parametrize(("other", "computed"), [(CAT, 7), (DOG, 12), (TEXT, 12)])
def test_two_images_of_one_size_are_not_shared(other, computed):
    examples, partitioning = [Example.of(CAT), Example.of(other)], Partitioning(1, 99, True, True, False, 1e9)
    forest = lay_out([CAT, other], share=True)

    assert len(forest.ids) == computed and forest.ids.min() == 5
    for step in (examples, [Group(tuple(examples))]):
        assert [micro.tokens for micro in partition(step, partitioning)[0]] == [computed]
    assert (store.hash_of(examples[0]) == store.hash_of(examples[1])) == (other is CAT)


def test_the_hash_of_text_is_the_one_that_stored_runs_have():
    words = np.array([5, 6, 9, 9, 9, 7 + 2**31, 8 + 2**31], dtype="<u4")

    assert store.hash_of(Example.of(TEXT, TEXT), b"{}") == xxhash.xxh3_64_intdigest(2 * words.tobytes() + b"{}")
    bad = Example.of(replace(TEXT, desirable=False))
    assert store.hash_of(bad) == xxhash.xxh3_64_intdigest((words + np.uint32(2**30)).tobytes())


def test_a_store_gives_back_labels_and_media(tmp_path):
    examples = [Example.of(TEXT, CAT), Example.of(replace(DOG, desirable=False))]
    with store.Writer(tmp_path) as writer:
        writer.append(store.pack([store.PreparedRow(0, 1, Fingerprint(1, 2), [one]) for one in examples]))
    stored = store.Store(tmp_path, ["rows.jsonl"])

    found = [(sequence.media, sequence.desirable) for index in range(2) for sequence in stored[index]]
    assert found == [((), True), (CAT.media, True), (DOG.media, False)]
    assert [store.hash_of(stored[index]) for index in range(2)] == stored.records["hash"].tolist()
