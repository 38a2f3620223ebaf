"""Loading, running and sampling from one model."""

from gold.models.quiet import drop_unasked_messages

drop_unasked_messages()
