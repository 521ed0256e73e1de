import pytest

from bilevel_jax import builder


@pytest.fixture
def reuse_tiny_model(tiny_model, monkeypatch):
    """Makes the builder take the loaded tiny model, which saves a second in each test."""

    def get_model(name, revision, select_compute):
        backbone = tiny_model.backbone
        return tiny_model._replace(backbone=backbone.with_compute(select_compute(backbone)))

    monkeypatch.setattr(builder, "load_model", get_model)
