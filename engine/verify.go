package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/reel/reel/cursor"
	"github.com/reel/reel/internal/env"
	"github.com/reel/reel/internal/store/commitlog"
	"github.com/reel/reel/internal/store/replica"
	"github.com/reel/reel/internal/store/state"
)

// TopicReport is what Verify or Repair found in one topic.
type TopicReport struct {
	Topic   string `json:"topic"`
	Offsets Range  `json:"offsets"`
	Bytes   int64  `json:"bytes"`
	// Damage lists messages that were synced and cannot be read.
	Damage []DamageError `json:"damage,omitempty"`
	// TornBytes is the size of an unfinished write at the end of the log. That is
	// normal after a crash, and the next Open cuts it.
	TornBytes int64 `json:"torn_bytes,omitzero"`
	// DamagedCursors names subscriptions that need a seek, or to be deleted.
	DamagedCursors []string `json:"damaged_cursors,omitempty"`
	// Aside is the directory in which Repair kept the damaged files.
	Aside string `json:"aside,omitzero"`
}

// Verify reads and checks all the data in dir, which must not be open, and
// changes nothing. Damage to messages or cursors is reported in the result. Other
// damage gives ErrCorrupt, beside the reports of the topics that it spares.
// In the directory of a cluster's node, each replica has a report of its own.
func Verify(ctx context.Context, dir string) ([]TopicReport, error) {
	return examine(ctx, directory{env.Get(slot{}).FS, dir}, false)
}

// Repair is Verify, and then makes each damaged log readable from end to end.
// The offsets reported as damaged are given up, and consumers pass over them; all
// others keep their messages. The damaged files are kept aside. Cursors are left
// as they are, since only their owner can say where one should be. It refuses the
// directory of a cluster's node, since replicas must not differ.
func Repair(ctx context.Context, dir string) ([]TopicReport, error) {
	return examine(ctx, directory{env.Get(slot{}).FS, dir}, true)
}

func examine(ctx context.Context, dir directory, repair bool) (reports []TopicReport, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("examine %q: %w", dir.path, err)
		}
	}()
	lock, m, err := dir.lock(false)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()
	if err := m.checkAlone(); err != nil && repair {
		return nil, err
	}
	db, err := state.Open(dir.fs, dir.join(stateDir), state.Options{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, db.Close()) }()
	known, err := db.Directory()
	if err != nil {
		return nil, err
	}
	errs := []error{db.Check(), dir.checkLogs(known.NextID)}
	for name, err := range known.Damaged {
		errs = append(errs, fmt.Errorf("topic %q: %w", name, err))
	}
	logs, err := storedLogs(db, known)
	errs = append(errs, err)
	for _, l := range logs {
		if err := ctx.Err(); err != nil {
			return reports, err
		}
		report := TopicReport{Topic: l.name}
		if err := report.examine(dir, l, db.Topic(l.id), repair); err != nil {
			errs = append(errs, fmt.Errorf("topic %q: %w", l.name, err))
		} else {
			reports = append(reports, report)
		}
	}
	return reports, errors.Join(errs...)
}

// storedLog is a topic, or a replica.
type storedLog struct {
	name    string
	id      state.TopicID
	replica *replica.Extent
}

// storedLogs lists them by name, as far as it can.
func storedLogs(db *state.DB, known state.Directory) (logs []storedLog, _ error) {
	for name, id := range known.Topics {
		logs = append(logs, storedLog{name: name, id: id})
	}
	replicas, err := replica.StoredReplicas(db)
	for id, extent := range replicas {
		record, _ := db.Topic(id).Record() // examining it finds that error again
		logs = append(logs, storedLog{cmp.Or(record.Name, topicName(id)), id, &extent})
	}
	slices.SortFunc(logs, func(a, b storedLog) int { return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.id, b.id)) })
	return logs, err
}

func (r *TopicReport) examine(dir directory, l storedLog, rows state.Topic, repair bool) error {
	mark, markErr := rows.Mark()
	_, recordErr := rows.Record()
	_, producersErr := rows.Producers()
	records, damaged, subscriptionsErr := rows.Subscriptions()
	err := errors.Join(markErr, recordErr, producersErr, subscriptionsErr, rows.LoadWaiting(new(cursor.Set)))
	if err != nil {
		return err
	}
	r.DamagedCursors = slices.Collect(maps.Keys(damaged))
	for name, record := range records {
		if _, err := rows.Progress(record.ID, record.Epoch); err != nil {
			r.DamagedCursors = append(r.DamagedCursors, name)
		}
	}
	slices.Sort(r.DamagedCursors)

	id, holds := l.id, logMark(mark)
	if l.replica != nil {
		holds = l.replica.Mark() // the topic's mark is the leader's, whose segments may differ
	}
	log, err := commitlog.Verify(dir.fs, dir.topic(id), holds)
	if err == nil && repair && len(log.Damage) > 0 {
		r.Aside = filepath.Join(dir.join(damagedDir), topicName(id))
		log, err = commitlog.Repair(dir.fs, dir.topic(id), r.Aside, holds)
	}
	r.Offsets, r.Bytes, r.Damage, r.TornBytes = log.Offsets, log.Bytes, log.Damage, log.TornBytes
	r.Offsets.First = max(r.Offsets.First, mark.Start)
	return err
}
