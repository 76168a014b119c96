package registry

import (
	"fmt"
	"slices"
	"strings"

	"github.com/reel/reel/broker/internal/pulsar/protocol"
	"github.com/reel/reel/wire"
)

// Pulsar's names map to native ones like this, so a topic's namespace can be
// told from its name and needs no record:
//
//	persistent://public/default/orders    orders
//	persistent://shop/eu/orders           shop/eu/orders
//	non-persistent://shop/eu/ticks        non-persistent://shop/eu/ticks
const (
	// DefaultNamespace holds the topics whose native names name no other.
	DefaultNamespace = "public/default"

	persistent    = "persistent://"
	nonPersistent = "non-persistent://"
)

// NativeName returns the name under which a Pulsar topic is stored.
func NativeName(name string) (string, error) {
	path, domain := strings.TrimPrefix(name, persistent), ""
	if rest, ok := strings.CutPrefix(name, nonPersistent); ok {
		path, domain = rest, nonPersistent
	} else if !strings.Contains(name, "/") {
		path = DefaultNamespace + "/" + name
	}
	namespace, local, ok := splitPath(path)
	if !ok {
		return "", protocol.Fail(protocol.InvalidTopicName, "invalid topic name %.300q: want TOPIC or persistent://TENANT/NAMESPACE/TOPIC", name)
	}
	native := domain + path
	if domain == "" && namespace == DefaultNamespace {
		native = local
	}
	if err := wire.CheckName("topic", native); err != nil {
		return "", protocol.Fail(protocol.InvalidTopicName, "%v", err)
	}
	return native, nil
}

func splitPath(path string) (namespace, local string, ok bool) {
	parts := strings.SplitN(path, "/", 3)
	if len(parts) < 3 || parts[0] == "" || parts[1] == "" || parts[2] == "" {
		return "", "", false
	}
	return parts[0] + "/" + parts[1], parts[2], true
}

// FullName returns the name by which Pulsar's clients know a native topic.
func FullName(native string) string {
	if !Persistent(native) {
		return native
	}
	if namespace, _, ok := splitPath(native); ok && namespace != DefaultNamespace {
		return persistent + native
	}
	return persistent + DefaultNamespace + "/" + native
}

// Namespace returns the namespace of a native topic, as in "public/default".
func Namespace(native string) string {
	if namespace, _, ok := splitPath(strings.TrimPrefix(native, nonPersistent)); ok {
		return namespace
	}
	return DefaultNamespace
}

// Persistent reports whether a native topic keeps messages for absent consumers.
func Persistent(native string) bool { return !strings.HasPrefix(native, nonPersistent) }

// PartitionName returns the full name of one partition of a native topic.
func PartitionName(native string, i int) string {
	return fmt.Sprintf("%s-partition-%d", FullName(native), i)
}

func checkNamespace(namespace string) error {
	if got, _, _ := splitPath(namespace + "/topic"); got != namespace || got == "" {
		return fmt.Errorf("%w namespace %.300q: want TENANT/NAMESPACE", wire.ErrInvalid, namespace)
	}
	return wire.CheckName("namespace", namespace)
}

// modes are the engine's, by Pulsar's subscription type.
var modes = []wire.Mode{
	protocol.Exclusive: wire.Exclusive, protocol.Shared: wire.Shared,
	protocol.Failover: wire.Failover, protocol.KeyShared: wire.KeyShared,
}

// ModeOf returns the mode that serves a type of subscription, if one does.
func ModeOf(t protocol.SubscriptionType) (wire.Mode, bool) {
	if t < 0 || int(t) >= len(modes) {
		return 0, false
	}
	return modes[t], true
}

// TypeOf is the inverse of ModeOf.
func TypeOf(m wire.Mode) protocol.SubscriptionType {
	return protocol.SubscriptionType(slices.Index(modes, m))
}
