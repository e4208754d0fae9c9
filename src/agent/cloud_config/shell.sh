#!/bin/bash
# Runs the commands $2/N.sh for N from $3 up to but not including $4, and records its own progress as files in $2,
# so that the record is right whether or not the agent lives. command_log.rs reads them.
#
# "supervise" starts a shell, and another whenever a command ends that shell with status 0 (by exit or exec).
# "run" is the shell that the commands share. It must work under any options, PATH and IFS that they set.

__byoh_role=$1 __byoh_dir=$2 __byoh_next=$3 __byoh_count=$4 __byoh_sentinel=$5 __byoh_sync=${6-}
set --

# Without -d, the sync of uutils flushes every file system, and hangs on one whose server is gone.
__byoh_mark() {
  : >>"$__byoh_dir/$1" && "$__byoh_sync" -d "$__byoh_dir/$1" "$__byoh_dir"
}

__byoh_note_sentinel() {
  [[ ! -e $__byoh_sentinel ]] || __byoh_mark "$1.succeeded"
}

__byoh_note_success() {
  if [[ -e $__byoh_dir/$1.kubeadm || -e $__byoh_dir/$1.starts-node ]]; then
    __byoh_mark "$1.succeeded"
  else
    __byoh_note_sentinel "$1"
  fi
}

if [[ $__byoh_role == supervise ]]; then
  __byoh_sync=$(type -P sync) || __byoh_sync=/bin/sync
  while ((__byoh_next < __byoh_count)); do
    "$BASH" "$0" run "$__byoh_dir" "$__byoh_next" "$__byoh_count" "$__byoh_sentinel" "$__byoh_sync" </dev/null
    status=$?
    [[ -e $__byoh_dir/$__byoh_next.begun ]] || exit $((status == 0 ? 1 : status))
    while [[ -e $__byoh_dir/$((__byoh_next + 1)).begun ]]; do ((++__byoh_next)); done
    # A command's EXIT trap can replace the status.
    [[ ! -s $__byoh_dir/failed ]] || status=$(<"$__byoh_dir/failed")
    if ((status != 0)); then
      echo "$status" >"$__byoh_dir/failed" && __byoh_mark failed
      __byoh_note_sentinel "$__byoh_next"
      exit "$status"
    fi
    __byoh_note_success "$__byoh_next" && __byoh_mark "$__byoh_next.done" || exit
    ((++__byoh_next))
  done
  exit 0
fi

# What the commands leave of the agent's environment is not saved, so a corrected proxy setting reaches a retry.
declare -A __byoh_inherited
for __byoh_name in $(compgen -e); do __byoh_inherited[$__byoh_name]=${!__byoh_name-}; done

__byoh_path=$PATH
declare -A __byoh_proxy_settings=()

# Prints the commands that bring a new shell to this one's state.
__byoh_describe() (
  __byoh_options=$-
  set +aeu
  declare -p IFS
  IFS=$'\n'
  for __byoh_name in $(compgen -v); do
    case $__byoh_name in
      __byoh_* | BASH* | _ | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS) ;;
      PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
      *) [[ ${__byoh_inherited[$__byoh_name]-$'\1'} == "${!__byoh_name}" ]] || declare -p "$__byoh_name" ;;
    esac
  done
  for __byoh_name in "${!__byoh_inherited[@]}"; do
    [[ -n ${!__byoh_name+set} ]] || builtin printf 'unset %q\n' "$__byoh_name"
  done
  builtin printf '__byoh_folder=%q\n' "$PWD"
  umask -p
  shopt -p
  for __byoh_name in $(compgen -A function); do
    [[ $__byoh_name == __byoh_* ]] || declare -f "$__byoh_name"
  done
  declare -Fx
  shopt -po pipefail
  builtin printf 'set -%sB\n' "${__byoh_options//[^aefuxCE]/}"
)

__byoh_give_up() {
  builtin echo "cannot record progress in $__byoh_dir; check that its disk has room"
  builtin exit 74
}

__byoh_is() {
  [[ -e $__byoh_dir/$__byoh_entry.$1 ]]
}

# kubeadm copies every variable whose name ends in _proxy into the manifests of the control plane and of kube-proxy.
__byoh_set_proxy_for_kubeadm() {
  local IFS=$'\n' __byoh_name __byoh_value __byoh_scheme __byoh_direct=${NO_PROXY:-${no_proxy-}}
  for __byoh_name in $(compgen -e); do
    __byoh_value=${!__byoh_name-} __byoh_scheme=
    [[ ${__byoh_name,,} == *_proxy && ${__byoh_name,,} != no_proxy && -n $__byoh_value ]] || continue
    __byoh_proxy_settings[$__byoh_name]=$__byoh_value
    [[ $__byoh_value != *://* ]] || __byoh_scheme=${__byoh_value%%://*}://
    [[ $__byoh_value != *@* ]] || export "$__byoh_name=$__byoh_scheme${__byoh_value##*@}"
  done
  [[ ${#__byoh_proxy_settings[@]} != 0 && $__byoh_direct != '*' ]] || return 0
  __byoh_proxy_settings[NO_PROXY]=${NO_PROXY-} __byoh_proxy_settings[no_proxy]=${no_proxy-}
  while read -r __byoh_value; do
    [[ ,$__byoh_direct, == *",$__byoh_value,"* ]] || __byoh_direct+=${__byoh_direct:+,}$__byoh_value
  done <"$__byoh_dir/../no-proxy"
  export NO_PROXY=$__byoh_direct no_proxy=$__byoh_direct
}

__byoh_restore_proxy() {
  local __byoh_name
  for __byoh_name in "${!__byoh_proxy_settings[@]}"; do export "$__byoh_name=${__byoh_proxy_settings[$__byoh_name]}"; done
  __byoh_proxy_settings=()
}

# A reboot empties /run, where kubeadm's configuration is, with what the commands have changed in it.
__byoh_save_volatile_files() (
  set +efuC
  PATH=$__byoh_path
  umask 077
  for __byoh_link in "$__byoh_dir"/../volatile/*.link; do
    command rm -f -- "${__byoh_link%.link}"
    [[ -f $__byoh_link ]] || continue
    command cp -L -- "$__byoh_link" "${__byoh_link%.link}" || exit
    "$__byoh_sync" -d "${__byoh_link%.link}" "${__byoh_link%/*}" || exit
  done
)

# `reboot` returns before the host goes down, and the next command must not start meanwhile. A reboot that is set for
# later is waited for too, unless kubeadm has succeeded.
__byoh_wait_for_reboot() (
  set +e
  PATH=$__byoh_path
  command sleep 5
  while [[ $(command systemctl is-system-running) == stopping ]] ||
    { [[ -e /run/systemd/shutdown/scheduled ]] && ! compgen -G "$__byoh_dir/*.succeeded" >/dev/null; }; do
    command sleep 1
  done
)

__byoh_save_state() {
  __byoh_describe >|"$__byoh_dir/$__byoh_entry.state" && "$__byoh_sync" -d "$__byoh_dir/$__byoh_entry.state"
}

__byoh_begin() {
  ((__byoh_next < __byoh_count)) || return 1
  __byoh_entry=$((__byoh_next++))
  ! __byoh_is reboots || __byoh_save_volatile_files || __byoh_give_up
  __byoh_mark "$__byoh_entry.begun" || __byoh_give_up
  [[ -z ${__byoh_folder-} ]] || builtin cd -- "$__byoh_folder" 2>&1 || builtin exit
  __byoh_folder=
  ! __byoh_is kubeadm || __byoh_set_proxy_for_kubeadm
}

__byoh_end() {
  __byoh_restore_proxy
  if __byoh_is reboots; then
    { __byoh_save_state && __byoh_mark "$__byoh_entry.saved"; } || __byoh_give_up
    __byoh_wait_for_reboot
  fi
  if (($1 != 0)) && __byoh_is optional; then
    builtin echo "$1" >|"$__byoh_dir/$__byoh_entry.ignored"
  elif (($1 != 0)); then
    builtin echo "$1" >|"$__byoh_dir/failed"
    builtin exit "$1"
  fi
  { __byoh_note_success "$__byoh_entry" && __byoh_save_state && __byoh_mark "$__byoh_entry.done"; } || __byoh_give_up
}

for ((__byoh_entry = __byoh_next - 1; __byoh_entry >= 0; __byoh_entry--)); do
  if [[ -e $__byoh_dir/$__byoh_entry.done && -e $__byoh_dir/$__byoh_entry.state ]]; then
    # shellcheck source=/dev/null
    . "$__byoh_dir/$__byoh_entry.state"
    break
  fi
done

# The braces keep our own commands out of the trace that "set -x" asks for.
while { __byoh_begin; } 2>/dev/null; do
  # shellcheck source=/dev/null
  . "$__byoh_dir/$__byoh_entry.sh"
  { __byoh_end $?; } 2>/dev/null
done
