from tests.inference.conftest import own_working_folder, tiny_checkpoint  # noqa: F401
