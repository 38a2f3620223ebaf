"""The options that limit a tool loop."""

from dataclasses import dataclass

from gold.options.fields import option, require_at_least


@dataclass
class ToolOptions:
    max_tool_calling_iterations: int | None = option(
        None, "The most turns of a sample whose calls are run. Unset: as many as fit.", kw_only=True
    )
    tool_timeout: float = option(
        30.0, "Seconds after which a call's result is an error. 0: no limit, and no threads.", kw_only=True
    )

    def check_tool_options(self) -> None:
        require_at_least(self, 0, "max_tool_calling_iterations", "tool_timeout")
