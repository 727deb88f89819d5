from tests.store.volumes import make_world  # noqa: F401
