package protocol

import "google.golang.org/protobuf/encoding/protowire"

// Partitions asks how many partitions a topic has.
type Partitions struct {
	Topic     string
	Request   uint64
	MustExist bool
}

func (*Partitions) kind() protowire.Number { return 21 }
func (m *Partitions) fields(c *Coder) {
	c.text(1, always, &m.Topic)
	num(c, 2, always, &m.Request)
	c.invertedFlag(6, &m.MustExist)
}

// PartitionsReply has a Count of zero for a topic that is not partitioned.
type PartitionsReply struct {
	Count   uint32
	Request uint64
	Outcome PartitionsOutcome
	Failure *Failure
}

func (*PartitionsReply) kind() protowire.Number { return 22 }
func (m *PartitionsReply) fields(c *Coder) {
	num(c, 1, always, &m.Count)
	num(c, 2, always, &m.Request)
	num(c, 3, always, &m.Outcome)
	c.failure(4, &m.Failure)
}

// Lookup asks which broker serves a topic.
type Lookup struct {
	Topic   string
	Request uint64
}

func (*Lookup) kind() protowire.Number { return 23 }
func (m *Lookup) fields(c *Coder) {
	c.text(1, always, &m.Topic)
	num(c, 2, always, &m.Request)
}

// LookupReply names a broker. With ThroughProxy, the client reaches it at the
// address that it asked, and names it in [Connect.ProxyTo].
type LookupReply struct {
	URL           string
	TLSURL        string
	Outcome       LookupOutcome
	Request       uint64
	Authoritative bool
	Failure       *Failure
	ThroughProxy  bool
}

func (*LookupReply) kind() protowire.Number { return 24 }
func (m *LookupReply) fields(c *Coder) {
	c.text(1, ifSet, &m.URL)
	c.text(2, ifSet, &m.TLSURL)
	num(c, 3, always, &m.Outcome)
	num(c, 4, always, &m.Request)
	c.flag(5, &m.Authoritative)
	c.failure(6, &m.Failure)
	c.flag(8, &m.ThroughProxy)
}

// ListTopics asks for the topics of a namespace.
type ListTopics struct {
	Request   uint64
	Namespace string
	Domain    Domain
}

func (*ListTopics) kind() protowire.Number { return 32 }
func (m *ListTopics) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	c.text(2, always, &m.Namespace)
	num(c, 3, ifSet, &m.Domain)
}

// ListTopicsReply has full names, with each partition on its own.
type ListTopicsReply struct {
	Request uint64
	Topics  []string
}

func (*ListTopicsReply) kind() protowire.Number { return 33 }
func (m *ListTopicsReply) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	list(c, 2, &m.Topics)
}

// GetSchema asks for a version of a topic's schema, or with none for the latest.
type GetSchema struct {
	Request uint64
	Topic   string
	Version []byte
}

func (*GetSchema) kind() protowire.Number { return 34 }
func (m *GetSchema) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	c.text(2, always, &m.Topic)
	c.blob(3, ifSet, &m.Version)
}

// GetSchemaReply answers GetSchema.
type GetSchemaReply struct {
	Request uint64
	Failure *Failure
	Schema  *Schema
	Version []byte
}

func (*GetSchemaReply) kind() protowire.Number { return 35 }
func (m *GetSchemaReply) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	c.failure(2, &m.Failure)
	optional(c, 4, &m.Schema)
	c.blob(5, ifSet, &m.Version)
}

// AddSchema asks for the version of a schema, which is stored if it is new.
type AddSchema struct {
	Request uint64
	Topic   string
	Schema  Schema
}

func (*AddSchema) kind() protowire.Number { return 39 }
func (m *AddSchema) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	c.text(2, always, &m.Topic)
	c.nested(3, &m.Schema)
}

// AddSchemaReply answers AddSchema.
type AddSchemaReply struct {
	Request uint64
	Failure *Failure
	Version []byte
}

func (*AddSchemaReply) kind() protowire.Number { return 40 }
func (m *AddSchemaReply) fields(c *Coder) {
	num(c, 1, always, &m.Request)
	c.failure(2, &m.Failure)
	c.blob(4, always, &m.Version)
}

// PartitionsOutcome says whether a PartitionsReply has a count.
type PartitionsOutcome int32

// PartitionsFailed is the outcome that comes with a Failure.
const PartitionsFailed PartitionsOutcome = 1

// LookupOutcome says what a client is to do with a LookupReply.
type LookupOutcome int32

// The outcomes of a lookup, but for a redirection.
const (
	LookupConnect LookupOutcome = 1
	LookupFailed  LookupOutcome = 2
)

// Domain selects topics by whether they are persistent.
type Domain int32

// The domains.
const (
	Persistent Domain = iota
	NonPersistent
	AllDomains
)

// URLs returns how a lookup names a broker: by the first URL, or by the second
// if it wants TLS. The first is never empty, because clients parse it regardless.
func URLs(hostPort string, secure bool) (plain, tls string) {
	if secure {
		tls = "pulsar+ssl://" + hostPort
	}
	return "pulsar://" + hostPort, tls
}
