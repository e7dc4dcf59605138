"""Looking at a scenario that the `live` fixture started."""

FORWARD = "scenario.method=forward"
SHORT = ("scenario.new_tokens=3", "scenario.input_shapes.sequence_length=8", "scenario.memory=false")


def effective(scenario):
    return scenario.finish()["effective"]


def said(scenario, code):
    """The messages of its warnings with this code so far, joined."""
    return "\n".join(notice["message"] for notice in scenario.session.warnings if notice["code"] == code)
