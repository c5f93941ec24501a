"""The environment variables that a recipe's run reads, which a container or a pod has to be given."""

from trainer.recipe import credentials
from trainer.recipe.schema import Recipe

_VALUES = {
    "hub": ("HF_TOKEN", "HF_ENDPOINT"),
    "wandb": ("WANDB_API_KEY", "WANDB_BASE_URL"),
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    "vllm": ("VLLM_API_KEY",),
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL"),
    "gs": ("STORAGE_EMULATOR_HOST",),
}
# These name a file. With each is the path, in the user's home, that its client reads when the variable is not set.
_FILES: dict[str, dict[str, str | None]] = {
    "mlflow": {"MLFLOW_TRACKING_SERVER_CERT_PATH": None, "MLFLOW_TRACKING_CLIENT_CERT_PATH": None},
    "s3": {
        "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
        "AWS_CONFIG_FILE": ".aws/config",
        "AWS_WEB_IDENTITY_TOKEN_FILE": None,
    },
    "gs": {"GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud/application_default_credentials.json"},
}


def _services(recipe: Recipe) -> list[str]:
    """List the outside services that the recipe may use."""
    services = ["hub", *recipe.output.trackers]
    if recipe.objective.samples_on_server:
        services.append("vllm")
    written = recipe.model_dump_json()
    return services + [scheme for scheme in ("s3", "gs") if f'"{scheme}://' in written]


def value_variables(recipe: Recipe) -> list[str]:
    """List the variables whose values the run reads. Only those that a reward's options name have to be set."""
    names = [name for service in _services(recipe) for name in _VALUES.get(service, ())]
    return list(dict.fromkeys([*names, *credentials.variable_names(recipe)]))


def file_variables(recipe: Recipe) -> dict[str, str | None]:
    """Return the variables that name a file which the run reads, each with its default path in the user's home."""
    return {name: default for service in _services(recipe) for name, default in _FILES.get(service, {}).items()}
