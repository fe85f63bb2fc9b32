# A stand-in for CANN's script. Like it, this needs bash, finds its own folder, and extends the paths.
toolkit=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ $# -gt 0 ]]; then
    echo "set_env.sh: unknown argument $1" >&2
    return 2
fi
export ASCEND_HOME_PATH=$toolkit ASCEND_TOOLKIT_HOME=$toolkit ASCEND_OPP_PATH=$toolkit/opp
export LD_LIBRARY_PATH=$toolkit/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$toolkit/python/site-packages${PYTHONPATH:+:$PYTHONPATH}
export PATH=$toolkit/bin:$PATH
