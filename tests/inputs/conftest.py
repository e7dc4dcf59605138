import pytest
from support import readers


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return readers.save(tmp_path_factory.mktemp("encoder"), "BertModel")


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A causal model with a chat template, whose end token comes often."""
    folder = readers.save(tmp_path_factory.mktemp("talker"), "LlamaForCausalLM", eos_token_id=list(range(100, 140)))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ {'system': 'rome', 'user': 'film', 'assistant': 'plot'}[m.role] }} {{ m.content }} "
        "{% endfor %}{% if add_generation_prompt %}plot{% endif %}"
    )
    return folder
