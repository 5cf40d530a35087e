"""TfIdfVectorizer on integers."""

import numpy as np
import pytest

from tests.support import check_op


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shape", [(2,), (3, 20)])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (1, 2, 2), (2, 3, 30)])
def test_tf_idf(mode, shape, shortest, longest, skips):
    check_op(
        "TfIdfVectorizer",
        np.random.default_rng(0).integers(3, size=shape),
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=skips,
        pool_int64s=[0, 2, 2, 1, 1, 1, 0, 1, 2],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[3, 0, 4, 1, 2],
        weights=[0.5, 1.5, 2.0, 3.0, 7.0],
    )
