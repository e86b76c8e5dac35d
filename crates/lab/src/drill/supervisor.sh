#!/bin/sh
# Supervisor of a host fault. Runs the command $1, prints its exit code, and runs the undo command
# $2 when stdin closes or after $3 seconds. The drill owns the write end of that pipe, so the pipe
# also closes if the drill is killed.
trap : HUP INT PIPE TERM
timeout -k 1 "$3" sh -c "$1" < /dev/null > /dev/null
echo "$?"
timeout "$3" cat > /dev/null
exec timeout -k 1 300 sh -c "$2" < /dev/null > /dev/null
