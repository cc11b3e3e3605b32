import pytest

from fpn_det.config.settings import Overrides
from fpn_det.config.sweep import expand
from fpn_det.errors import UserError


@pytest.mark.parametrize("read", [Overrides.read, expand])
@pytest.mark.parametrize("key", ["data.root", "data.train.annotations"])
def test_data_that_is_named_twice_is_refused(read, key):
    with pytest.raises(UserError, match=rf"{key} is given 2 times.*data\.root=\[a,b\]"):
        read([f"{key}=a", "seed=1", f"+{key}=b"])


def test_other_keys_and_the_same_data_may_be_repeated():
    given = Overrides.read(["data.root=a", "data.root=a", "seed=1", "seed=2"])
    assert (given.value("data.root"), given.value("seed")) == ("a", 2)
