//! The flags of `etcd`.

use clap::{Args, Subcommand};

use crate::ctl::args::{WaitArgs, host_name, object_name};

#[derive(Debug, Subcommand)]
pub enum EtcdCommand {
    /// Have one control-plane host of a cluster save a snapshot of etcd
    #[command(after_help = "\
Examples:
  byohctl etcd snapshot blue
  byohctl etcd snapshot blue --host node-7 --directory /mnt/backup/etcd")]
    Snapshot {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        wait_args: WaitArgs,
    },
    /// List the snapshots that a cluster's control-plane hosts can read, oldest first
    #[command(visible_alias = "ls", after_help = "Examples:\n  byohctl etcd list blue")]
    List(Place),
    /// Put a cluster's etcd back to a snapshot, which loses every change since
    ///
    /// The cluster's API is away for some minutes, and its pods run on. The Cluster is paused meanwhile. If the command
    /// fails or is interrupted, run it again.
    #[command(after_help = "\
Examples:
  byohctl etcd restore blue default_blue_node-7_20260301T020000Z_scheduled.db
  byohctl etcd restore blue /root/etcd.db --host node-7")]
    Restore(RestoreArgs),
}

#[derive(Debug, Args)]
pub struct Place {
    /// The Cluster's name
    #[arg(value_parser = object_name)]
    pub cluster: String,
    /// The control-plane host that has the snapshot, or is to take it [default: any]
    #[arg(long, value_parser = host_name)]
    pub host: Option<String>,
    /// A directory that exists on the hosts [default: that in the ByoCluster's etcdSnapshots, or the agent's own]
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    pub directory: Option<String>,
}

#[derive(Debug, Args)]
pub struct RestoreArgs {
    #[command(flatten)]
    pub place: Place,
    /// A name from `etcd list`, or a file's absolute path on the host
    pub snapshot: String,
    /// An image with /usr/local/bin/etcdutl [default: the host's own etcdutl, or the node's image of etcd]
    #[arg(long, value_name = "IMAGE")]
    pub etcdutl_image: Option<String>,
    /// Leave out the control-plane hosts that are offline. Their Machines must be deleted afterwards
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub wait_args: WaitArgs,
}

fn absolute(text: &str) -> Result<String, &'static str> {
    text.starts_with('/').then(|| text.into()).ok_or("write an absolute path, since it is on the hosts")
}
