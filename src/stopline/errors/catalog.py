"""Every error code, with its category, its owner, what it means and how to mend it. A code is never reused."""

from typing import Literal, NamedTuple

Category = Literal["parse", "compile", "capability", "validation", "execution", "backend", "policy", "state"]
Owner = Literal["author", "setup", "provider", "operator", "stopline"]


class Code(NamedTuple):
    category: Category
    owner: Owner
    meaning: str
    fix: str
    """`{run}` stands for the id of the run."""


class _Catalog(dict[str, Code]):
    def __missing__(self, code: str) -> Code:
        """A journal may come from a later version, which has more codes."""
        return Code("execution", "author", f"This version of Stopline has no code {code}.", "See: stopline why {run}")


# fmt: off
CATALOG = _Catalog({
    # Defining
    "invalid_spec": Code(
        "compile", "author", "An option of an agent, tool, workflow or run is missing, unknown or out of range.",
        "Correct the option that the message names."),
    "invalid_schema": Code(
        "compile", "author", "A type cannot be validated or written as JSON.",
        "Use a Pydantic model, a dataclass, a TypedDict, an Enum, a Literal, or JSON types and containers of those."),
    "missing_default_model": Code(
        "compile", "setup", "The agent has no model.",
        "Give Agent(model=...), pass model= or --model to the run, or set STOPLINE_MODEL, such as openai:gpt-5-mini."),
    "operation_policy_violation": Code(
        "compile", "author", "An unsafe_once tool could run with nobody approving it.",
        "Declare the tool with approval=True."),
    "duplicate_operation": Code(
        "compile", "author", "Two tools of one agent share a name.",
        "Rename one of them with stopline.tool(name=...)."),
    "invalid_operation_handler": Code(
        "compile", "author", "A function cannot be called as a tool.",
        "Write a plain or async function with named parameters, such as def refund(order_id: str) -> str."),
    "missing_step_key": Code(
        "compile", "author", "A step's name and arguments do not say which call it is.",
        "Pass what it depends on as arguments, or name it: stopline.tool(account.close, key=account.id)."),
    "target_not_found": Code(
        "compile", "operator", "The agent or workflow to run cannot be found.",
        "Name it as app.py:name or package.module:name. It must be a variable at the top level of that module."),
    "target_import_failed": Code(
        "compile", "author", "The module that defines the agent or workflow raised while it was imported.",
        "Mend the line shown, then give the command again."),
    "run_during_import": Code(
        "compile", "author", "Importing the module would start a run, and so repeat that run's side effects.",
        'Move the call under `if __name__ == "__main__":`.'),
    "undeclared_idempotency": Code(
        "compile", "author", "A warning: a tool does not say whether it can be repeated, so it never is, unasked.",
        'Declare risk="read_only" or idempotency="idempotent" if that is true, or else idempotency="reconcile".'),
    "missing_dependency": Code(
        "capability", "setup", "A feature needs a package that is not installed.",
        "Install the extra that the message names."),

    # Input
    "invalid_usage": Code(
        "validation", "operator", "The command line is wrong.",
        "See stopline --help."),
    "missing_input": Code(
        "validation", "operator", "An agent was given no text to work on.",
        "Start a new run with a message that is not blank."),
    "invalid_input": Code(
        "validation", "operator", "The input does not fit what the agent or workflow takes.",
        "Correct the fields that the message names."),
    "invalid_context": Code(
        "validation", "author", "The run's context does not fit the agent's context type.",
        "Start a new run with a context in which the named fields are right."),
    "missing_deps": Code(
        "validation", "author", "The run was started with deps, which are never stored, and this resume has none.",
        "Resume from Python with deps=..., or give them to the agent. A command can still answer with --no-resume."),

    # Model calls
    "missing_provider_credentials": Code(
        "backend", "setup", "The provider's key is not set. No request was sent.",
        "Set the variable, then: stopline resume {run}"),
    "provider_auth_failed": Code(
        "backend", "setup", "The provider refused the key.",
        "Check the key and the endpoint, then: stopline resume {run}"),
    "model_not_found": Code(
        "backend", "setup", "The provider has no such model.",
        "Check the name and the endpoint, then: stopline resume {run} --model PROVIDER:NAME"),
    "provider_unreachable": Code(
        "backend", "provider", "The connection failed, timed out or was dropped, on every try.",
        "Check the endpoint, the network and any proxy, then: stopline resume {run}"),
    "rate_limited": Code(
        "backend", "provider", "The provider asked for fewer requests, or the quota is used up.",
        "Wait, or raise the quota, then: stopline resume {run}"),
    "provider_error": Code(
        "backend", "provider", "The provider reported a fault, or sent a reply that cannot be read.",
        "Act on the provider's message, then: stopline resume {run}"),
    "context_window_exceeded": Code(
        "backend", "author", "The prompt is longer than the model can take.",
        "Make the largest part smaller, or go on with a larger model: stopline resume {run} --model PROVIDER:NAME"),
    "output_truncated": Code(
        "backend", "author", "The reply was cut off at the token limit. No tool call in it was run.",
        'Raise the limit with Agent(settings={"max_tokens": ...}), then: stopline resume {run}'),
    "content_filtered": Code(
        "backend", "provider", "The model refused, or the provider's filter stopped the reply.",
        "Change the instructions or the model, then: stopline resume {run}"),
    "empty_llm_response": Code(
        "backend", "provider", "The reply had no text and no tool call.",
        "Ask again: stopline resume {run}"),
    "invalid_capability_result": Code(
        "capability", "author", "A custom or scripted model raised, or returned something that is not a reply.",
        "Have the model return a reply for every request."),
    "setting_unsupported": Code(
        "capability", "author", "A warning: the model's API has no such setting, so it was left out.",
        "Remove the setting, or send it as it is under extra_body."),
    "invalid_result": Code(
        "validation", "author", "The model's answer does not fit the output type, even after being told why.",
        "Make the instructions or the type clearer, or raise max_repairs, then: stopline resume {run}"),

    # Limits
    "max_model_turns_exceeded": Code(
        "policy", "author", "The agent used all its model calls without reaching an answer.",
        "If it is making progress, raise the limit: stopline resume {run} --max-turns N"),
    "max_tool_calls_exceeded": Code(
        "policy", "author", "The model asked for more tool calls than the agent may make.",
        "If it is making progress, raise the limit: stopline resume {run} --max-tool-calls N"),
    "turn_timeout_exceeded": Code(
        "policy", "author", "The agent ran past its deadline. Time spent waiting for a person does not count.",
        "Give it longer: stopline resume {run} --timeout SECONDS"),
    "budget_exhausted": Code(
        "policy", "operator", "The run and its children have used up a budget.",
        "Raise it: stopline resume {run} --budget AXIS=AMOUNT"),
    "unknown_price": Code(
        "policy", "author", "The run has a cost budget, but the price of its model is not known.",
        "Limit tokens instead: stopline resume {run} --budget cost=unbounded --budget tokens=N"),
    "timeout": Code(
        "execution", "author", "A tool ran past its own time limit.",
        "Raise the tool's timeout or mend what it waits for, then: stopline resume {run}"),
    "cancelled": Code(
        "policy", "operator", "The run was cancelled.",
        "See what it had done: stopline show {run}"),

    # Tools and approvals
    "unknown_operation": Code(
        "execution", "author", "The model keeps calling a tool that does not exist, after being told the real names.",
        "Add the tool or mend the instructions, then: stopline resume {run}"),
    "invalid_operation_arguments": Code(
        "validation", "author", "A step was called with arguments that do not fit its parameters.",
        "Correct the call, then: stopline resume {run}"),
    "invalid_output": Code(
        "validation", "author", "A tool or workflow returned a value that does not fit its return type.",
        "Correct the value or the annotation, then: stopline resume {run}"),
    "operation_failed": Code(
        "execution", "author", "A tool or step raised an exception.",
        "Mend the cause, then: stopline resume {run}"),
    "tool_refused": Code(
        "execution", "author", "A tool raised ToolError: it declined, and did not act.",
        "Handle the refusal, or mend its cause and then: stopline resume {run}"),
    "outcome_unknown": Code(
        "state", "operator", "A call that may have acted has no recorded result, so it is not made again.",
        "Find out whether it acted, then: stopline resolve {run} --result JSON | --retry | --fail"),
    "unsafe_once_incomplete_effect": Code(
        "state", "operator", "An unsafe_once call may have acted and has no recorded result. Its approval is spent.",
        "Find out whether it acted, then: stopline resolve {run} --result JSON | --retry | --fail"),
    "approval_denied": Code(
        "policy", "operator", "A person denied a tool call.",
        "To be asked again: stopline resume {run}. Deny with --continue to have the model told instead."),
    "approval_interrupt_mismatch": Code(
        "policy", "operator", "The answer names a wait that is not pending.",
        "Use one of the ids that are pending: stopline show {run}"),
    "approval_expired": Code(
        "policy", "operator", "The answer came after the wait had expired.",
        "To be asked again: stopline resume {run}"),
    "approval_already_resolved": Code(
        "policy", "operator", "The wait has been answered before. Nothing was run.",
        "See where the run stands: stopline show {run}"),
    "missing_approval_response": Code(
        "validation", "operator", "The answer is empty.",
        "Pass what a pending wait gives you, such as run.pending[0].approve()."),
    "invalid_approval_response": Code(
        "validation", "operator", "The answer is not one that this wait takes.",
        "See what the run waits for: stopline show {run}"),
    "invalid_approval_decision": Code(
        "validation", "author", "An approval handler returned something other than a valid decision.",
        "Return ApprovalDecision.allow(), .deny() or .edit(all_arguments), then: stopline resume {run}"),
    "approval_arguments_changed": Code(
        "state", "author", "A call was approved, but on replay the code asks for it with other arguments.",
        "Take times and ids from stopline.now(), random() and uuid(). To be asked afresh: stopline resume {run}"),

    # Workflows
    "workflow_failed": Code(
        "execution", "author", "A workflow's own code raised an exception.",
        "Mend the line shown, then: stopline resume {run}"),
    "unjournaled_effect": Code(
        "execution", "author", "A warning: a workflow acted outside any step, and every resume will do so again.",
        "Move the line into a function, and call it with await stopline.step(function, ...)."),
    "step_not_awaited": Code(
        "execution", "author", "A workflow called a tool without await, so the tool never ran.",
        "Inside a workflow every tool call is a step. Put await before it, then: stopline resume {run}"),
    "group_failed": Code(
        "execution", "author", "One or more branches of a parallel or pipeline group raised. The others finished.",
        "Mend the cause, or catch GroupFailed and use its slots, then: stopline resume {run}"),
    "unknown_agent": Code(
        "compile", "author", "The agent catalog has no profile of that name.",
        "Use one of the names listed, or add NAME.md to .agents/agents/."),
    "invalid_profile": Code(
        "compile", "author", "A warning: a file in the agent catalog is not a valid profile, and was skipped.",
        "Start it with YAML front matter that has a name and a description, between two lines of ---."),
    "invalid_role": Code(
        "compile", "setup", "The table of roles is malformed, or lacks a role that a call requires.",
        'Assign roles in the table that the message names, with lines such as: reviewer = "openai:gpt-5-mini"'),
    "invalid_prompt": Code(
        "compile", "author", "A prompt file cannot be read, or its slots and the variables given do not match.",
        "Give exactly one variable for each {{NAME}} in the file, then: stopline resume {run}"),
    "invalid_artifact": Code(
        "validation", "author", "An artifact cannot be published, or is not what its reference says.",
        "Correct the name, file or reference, then: stopline resume {run}"),
    "workspace_allocation": Code(
        "state", "operator", "The workspace is outside the project, cannot be made, or is in use by another run.",
        "Name a folder inside the project that no running run uses."),
    "worktree_failed": Code(
        "execution", "setup", "A git worktree could not be made, or what it stands on changed while it was in use.",
        "Look at the worktree and the main checkout, then: stopline resume {run}"),
    "call_not_found": Code(
        "state", "operator", "The run has no call with that id.",
        "Take an id such as c3 from: stopline show {run}"),
    "question_timed_out": Code(
        "policy", "operator", "Nobody answered a question in time.",
        "Catch this error in the workflow to go on without an answer."),
    "outside_run": Code(
        "execution", "author", "Something that needs a journal was called outside any run.",
        "Call it inside a workflow or a tool."),
    "blocking_call": Code(
        "execution", "author", "Async code inside a run made a blocking call that the run would have to serve.",
        "Use the awaited form: await agent.run(...) or await stopline.step(...)."),
    "nested_wait": Code(
        "execution", "author", "A tool that cannot be repeated tried to wait, and so could never go on.",
        "Make the tool a workflow, or declare it idempotent."),

    # Runs and the store
    "run_not_found": Code(
        "state", "operator", "No run, or more than one, matches that id.",
        "List the runs: stopline runs. The store is .stopline/ in the current folder, or STOPLINE_STORE."),
    "run_taken": Code(
        "state", "operator", "Another driver is running this run.",
        "Wait for it to finish, or stop it: stopline cancel {run}"),
    "output_not_ready": Code(
        "state", "author", "The output of a run was read before the run had completed.",
        "Check run.status first, and pass an answer to each of run.pending to resume(). See: stopline show {run}"),
    "run_conflict": Code(
        "state", "author", "The run id already belongs to a run with another target or input.",
        "Use a new run id, or the same target and input to attach to that run."),
    "missing_pending_effect": Code(
        "state", "operator", "The run is not waiting for an answer of this kind.",
        "See where the run stands: stopline show {run}"),
    "replay_diverged": Code(
        "state", "author", "Changed code may be about to repeat a side effect that is already recorded.",
        "Restore the old code and resume, or say which it is: stopline resolve {run} --same | --new"),
    "recorded_value_mismatch": Code(
        "state", "author", "A recorded value does not fit the type that the code now declares.",
        "Restore the type, or widen it to take the recorded value, then: stopline resume {run}"),
    "non_serializable_snapshot_value": Code(
        "state", "author", "A value cannot be recorded as JSON and read back unchanged.",
        "Use JSON values, or annotate the type (a Pydantic model or dataclass). Pass live objects as deps."),
    "store_unavailable": Code(
        "state", "setup", "The store cannot be read or written. No call starts unrecorded.",
        "Check the disk, the permissions and STOPLINE_STORE, then give the command again."),
    "unsupported_store_version": Code(
        "state", "setup", "A newer Stopline wrote this store. It was left as it is.",
        "Upgrade Stopline."),
    "error_index_unavailable": Code(
        "state", "setup", "A warning: a failure could not be added to the error index. The store still has it.",
        "Check the index, and repair a torn line: stopline doctor --fix"),
    "evidence_unavailable": Code(
        "state", "setup", "A warning: the run's folder of evidence could not be written. The store still has it all.",
        "Check the disk and the permissions. This writes the folder again: stopline why {run}"),
    "nothing_to_reproduce": Code(
        "state", "operator", "The run has never failed, so there is no failure to make a test of.",
        "Find a run that has: stopline errors"),
    "recording_unusable": Code(
        "state", "author", "A test's recording cannot be read, or the code no longer comes to the recorded failure.",
        "Run the code until it fails again, and make a new test: stopline repro last"),
    "file_not_written": Code(
        "state", "operator", "A command could not write a file, or would have replaced one.",
        "Choose another folder with --out, or replace the file with --force."),
    "internal_error": Code(
        "execution", "stopline", "Stopline itself raised an exception that has no code. This is a bug.",
        "Report it, with what this prints: stopline why {run}"),
})
# fmt: on

_CAUSES = {
    "call-timeout": "turn_timeout_exceeded",
    "host-turn-timeout": "timeout",
    "provider-error": """provider_auth_failed provider_unreachable provider_error missing_provider_credentials
        model_not_found rate_limited context_window_exceeded output_truncated content_filtered""",
    "sdk-unavailable": "missing_dependency",
    "assistant-turn-budget": "max_model_turns_exceeded",
    "tool-call-budget": "max_tool_calls_exceeded",
    "empty-answer": "empty_llm_response",
    "output-contract-exhausted": "invalid_result",
    "run-policy-blocked": "approval_denied budget_exhausted",
    "unclassified": "internal_error",
}
_CAUSE_OF = {code: cause for cause, codes in _CAUSES.items() for code in codes.split()}


def cause_of(code: str) -> str:
    """The coarser name under which the error index files a code."""
    return _CAUSE_OF.get(code) or code.replace("_", "-")
