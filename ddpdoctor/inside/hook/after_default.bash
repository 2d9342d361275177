# Every bash of a job reads this, as its BASH_ENV, if a script of that job gives PYTHONPATH a default. The variable stays
# empty until then, and gets the hook before the next command.

_ddpdoctor_hook=${BASH_SOURCE[0]%/*}
eval "_ddpdoctor_users_file=\"${PYTHONDDPDOCTOR_BASH_ENV-}\"" # bash expands the value of BASH_ENV too.
if [ -e "$_ddpdoctor_users_file" ]; then . "$_ddpdoctor_users_file"; fi

# `case` leaves $_ alone, and the redirection keeps this out of the trace of `set -x`.
trap '{
    case ${PYTHONPATH-} in
        "") ;;
        *"$_ddpdoctor_hook"*) trap - DEBUG ;;
        *) trap - DEBUG; printf -v PYTHONPATH %s "$_ddpdoctor_hook:$PYTHONPATH" || true ;;
    esac
} 2>/dev/null' DEBUG
