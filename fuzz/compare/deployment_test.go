package compare

import (
	"io"
	"os"
	"path"
	"testing"

	"github.com/reel/reel/broker"
	"github.com/reel/reel/client"
	. "github.com/reel/reel/internal/testing/brokertest"
	"github.com/reel/reel/internal/vfs/memfs"
)

// deployment is one of the three things that are compared.
type deployment interface {
	// connect returns a new way in. Any earlier one is not used again.
	connect() api
	// backUp copies the data to a new directory.
	backUp(dir string)
	// restart stops everything cleanly, and starts it again: on the backup in dir, unless that is empty.
	restart(dir string)
}

// standalone is an engine with a broker on it, which is used either directly or through a client.
type standalone struct {
	t      *testing.T
	server *Server
	remote bool
	peer   *Peer
}

func startEmbedded(t *testing.T) deployment {
	return &standalone{t: t, server: Start(t, broker.Options{})}
}

func startSingle(t *testing.T) deployment {
	return &standalone{t: t, server: Start(t, broker.Options{}), remote: true}
}

func (d *standalone) connect() api {
	if !d.remote {
		return embeddedAPI{d.server.Engine}
	}
	d.peer = d.server.Dial(client.Options{})
	return remoteAPI{d.peer.Client}
}

func (d *standalone) backUp(dir string) {
	if d.remote {
		OK(d.t, d.peer.Backup(d.t.Context(), dir))
	} else {
		OK(d.t, d.server.Engine.Backup(d.t.Context(), dir))
	}
}

func (d *standalone) restart(dir string) {
	d.server.Stop()
	d.server.Disk = restored(d.t, d.server.Disk, dir)
	d.server.Start()
}

// threeNodes is a cluster. It cannot be backed up while it runs, so its backup is a copy of
// each node's directory, made while all are stopped.
type threeNodes struct {
	t       *testing.T
	cluster *Cluster
}

func startCluster(t *testing.T) deployment { return threeNodes{t, StartCluster(t, "a", "b", "c")} }

func (d threeNodes) connect() api { return remoteAPI{d.cluster.Dial("client", client.Options{})} }

func (d threeNodes) backUp(dir string) {
	d.whileStopped(func(n *Node) { copyTree(d.t, n.Disk, "/data", n.Disk, dir) })
}

func (d threeNodes) restart(dir string) {
	d.whileStopped(func(n *Node) { n.Disk = restored(d.t, n.Disk, dir) })
}

func (d threeNodes) whileStopped(f func(*Node)) {
	for _, name := range d.cluster.Names() {
		d.cluster.Nodes[name].Stop()
		f(d.cluster.Nodes[name])
	}
	d.cluster.StartAll()
}

// restored returns a new disk whose data is the backup in dir, or the same disk if dir is empty.
func restored(t *testing.T, disk *memfs.FS, dir string) *memfs.FS {
	if dir == "" {
		return disk
	}
	fresh := memfs.New()
	copyTree(t, disk, dir, fresh, "/data")
	copyTree(t, disk, dir, fresh, dir) // so that it can be restored again
	return fresh
}

func copyTree(t *testing.T, src *memfs.FS, from string, dst *memfs.FS, to string) {
	info := Must(src.Stat(from))(t)
	if info.IsDir() {
		OK(t, dst.Mkdir(to))
		for _, name := range Must(src.List(from))(t) {
			copyTree(t, src, path.Join(from, name), dst, path.Join(to, name))
		}
		return
	}
	in, out := Must(src.OpenFile(from, os.O_RDONLY))(t), Must(dst.OpenFile(to, os.O_CREATE|os.O_RDWR))(t)
	Must(io.Copy(io.NewOffsetWriter(out, 0), io.NewSectionReader(in, 0, info.Size())))(t)
	OK(t, in.Close())
	OK(t, out.Close())
}
