package state

import (
	"errors"
	"maps"
	"slices"

	"github.com/reel/reel/wire"
)

// TopicID names a topic's rows and its directory. Ids count from 1, and none is used twice.
type TopicID uint64

// Directory lists the topics that exist, and those whose deletion is unfinished.
type Directory struct {
	Topics map[string]TopicID
	// Damaged has the names whose ids cannot be read, and why.
	Damaged map[string]error
	// Deleted lists topics whose files may still have to be removed.
	Deleted []TopicID
	NextID  TopicID
}

// Directory reads the list of topics.
func (db *DB) Directory() (Directory, error) {
	r := rows{db: db}
	d := Directory{Topics: make(map[string]TopicID), Damaged: make(map[string]error), NextID: 1}
	if next, err := r.getNumbers(key{rowNextID}, 1); err == nil {
		d.NextID = TopicID(next[0])
	} else if !errors.Is(err, wire.ErrNotFound) {
		return d, err
	}
	err := r.each(key{rowTopicID}, nil, func(name, value []byte, err error) (bool, error) {
		id, parseErr := parseNumbers(value, 1)
		if parseErr != nil {
			d.Damaged[string(name)] = errors.Join(err, parseErr)
		} else {
			d.Topics[string(name)] = TopicID(id[0])
		}
		return true, nil
	})
	if err != nil {
		return d, err
	}
	err = r.each(key{rowTombstone}, nil, func(rest, _ []byte, err error) (bool, error) {
		// A damaged row must never cause a delete.
		if id, parseErr := parseNumbers(rest, 1); err == nil && parseErr == nil {
			d.Deleted = append(d.Deleted, TopicID(id[0]))
		}
		return true, nil
	})
	return d, err
}

// CreateTopic records a topic under id, which must be the next one.
func (db *DB) CreateTopic(id TopicID, r TopicRecord) error {
	var own, c Change
	own.SetTopic(r)
	// The rows go first. If a crash comes before the name points to them, the id is
	// still unused, and the next topic to be created overwrites them.
	if err := db.Topic(id).Commit(&own); err != nil {
		return err
	}
	c.put(key{rowTopicID}.name(r.Name), numbers(uint64(id)))
	c.put(key{rowNextID}, numbers(uint64(id+1)))
	return db.commit(nil, &c)
}

// DeleteTopic removes a topic's rows, and lists it as Deleted until it is forgotten.
func (db *DB) DeleteTopic(id TopicID, name string) error {
	var c Change
	c.delete(key{rowTopicID}.name(name))
	c.deleteAll(db.Topic(id).prefix)
	c.put(key{rowTombstone}.number(uint64(id)), nil)
	return db.commit(nil, &c)
}

// DeleteDamagedName removes a name whose row is damaged. Nothing in that row can be
// trusted, so it finds the topic by its own intact record instead: one that has this
// name, and that belongs to no other name and to no replica. It deletes that topic as
// DeleteTopic does, and returns its id. If there is none, only the name goes, and the id is 0.
func (db *DB) DeleteDamagedName(name string) (TopicID, error) {
	d, err := db.Directory()
	if err != nil {
		return 0, err
	}
	taken := make(map[TopicID]bool)
	for _, id := range slices.AppendSeq(d.Deleted, maps.Values(d.Topics)) {
		taken[id] = true
	}
	for id := TopicID(1); id < d.NextID; id++ {
		if taken[id] {
			continue
		}
		record, recordErr := db.Topic(id).Record()
		_, replicaErr := db.Topic(id).get(key{rowReplica})
		if recordErr == nil && record.Name == name && errors.Is(replicaErr, wire.ErrNotFound) {
			return id, db.DeleteTopic(id, name)
		}
	}
	var c Change
	c.delete(key{rowTopicID}.name(name))
	return 0, db.commit(nil, &c) // this also reports a disk error that the search has met
}

// ForgetTopic says that a deleted topic's files are gone, and removes any rows it has left.
func (db *DB) ForgetTopic(id TopicID) error {
	var c Change
	c.deleteAll(topicPrefix(id))
	c.delete(key{rowTombstone}.number(uint64(id)))
	return db.commit(nil, &c)
}

// Property returns the value of a property, or wire.ErrNotFound.
func (db *DB) Property(name string) ([]byte, error) {
	return rows{db: db}.get(key{rowProperty}.name(name))
}

// Properties returns the properties whose names start with prefix.
func (db *DB) Properties(prefix string) (map[string][]byte, error) {
	return db.namedRows(rowProperty, prefix)
}

// SetProperty sets a property, or removes it if value is nil.
func (db *DB) SetProperty(name string, value []byte) error {
	var c Change
	if k := (key{rowProperty}).name(name); value == nil {
		c.delete(k)
	} else {
		c.put(k, value)
	}
	return db.commit(nil, &c)
}
