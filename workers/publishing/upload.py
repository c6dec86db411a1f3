"""Sends files to the Hugging Face Hub as one commit, so that a failure leaves the repository as it was."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from workers.stage.errors import StageError


def upload(repo_id: str, files: dict[str, Path | bytes], message: str, *, private: bool) -> dict[str, str | bool]:
    api = HfApi()
    try:
        # A name with no owner comes back with the user's.
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        is_private = bool(api.model_info(repo_id).private)
        if private and not is_private:
            raise StageError(
                f"{repo_id} exists and is public, so nothing was uploaded. Make it private, choose another "
                "artifact_repo_id, or rerun the sweep with publish.private=false."
            )
        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        commit = api.create_commit(repo_id, operations, commit_message=message)
    except StageError:
        raise
    except Exception as error:  # The client's transport errors share no base class across its releases.
        raise StageError(
            f"cannot upload to {repo_id}: {type(error).__name__}: {' '.join(str(error).split())}\n"
            "Check the network, and that HF_TOKEN may write there. Then `rerun` the sweep: only this stage runs again."
        ) from None
    return {"repo_id": repo_id, "private": is_private, "commit": commit.oid, "url": commit.commit_url}
