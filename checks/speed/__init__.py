"""Why a running job is slow."""
