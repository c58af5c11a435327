"""What a session's steps make during one call."""


def shapes_made_by(op, session, feeds):
    """The shape of the first result of each step that runs this operator."""
    shapes = []

    def note(label, kernel, start, end, inputs, outputs):
        if label.op == op:
            shapes.append(outputs[0].shape)

    session._observe([feeds[given.name] for given in session.get_inputs()], None, note)
    return shapes
