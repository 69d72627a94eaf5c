package leaselock

import (
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	memorySets    = 512
	setSize       = 8
	maxRecordSize = 4 << 10
)

// source says how a view was come by.
type source int

const (
	unread     source = iota // there is no view yet
	remembered               // from earlier: fit to try a conditional write on, unfit to answer from
	observed                 // from a read or a watch
	written                  // the reply to the caller's own write
)

// view is a Record with what this process knows about it.
type view struct {
	record.Record
	source source
	since  time.Time // when this Version was first seen
	sent   time.Time // when the write was sent, if source is written
}

// asHint returns v as something that may no longer be true.
func (v view) asHint() view {
	v.source = min(v.source, remembered)
	return v
}

// memory is what a Client keeps about the Leases that it met last. Forgetting one costs a read, or a longer
// wait for a dead holder, and never safety.
//
// It is a fixed table of small sets, because a map whose keys keep changing grows though its length does not.
type memory struct {
	seed maphash.Seed

	mu   sync.Mutex
	sets [memorySets][]sighting // each with the most recent first
}

type sighting struct {
	key     types.NamespacedName
	version uint64 // hashed, because a holder's name can be of any size
	since   time.Time
	own     *record.Record // set if the last that was seen is the reply to a write
}

func newMemory() *memory { return &memory{seed: maphash.MakeSeed()} }

// note records that r has just been seen.
func (m *memory) note(r record.Record, from source) view {
	s := sighting{key: r.Key, version: maphash.Comparable(m.seed, r.Version()), since: time.Now()}
	if from == written && r.Size() <= maxRecordSize {
		s.own = &r
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	set, i := m.findLocked(r.Key)
	if i >= 0 {
		if last := (*set)[i]; last.version == s.version {
			s.since = last.since
		}
		*set = slices.Delete(*set, i, i+1)
	}
	if r.Exists {
		*set = slices.Insert((*set)[:min(len(*set), setSize-1)], 0, s)
	}
	return view{Record: r, source: from, since: s.since}
}

// recall returns the Lease as this Client's last write left it, unless it has been seen since.
func (m *memory) recall(key types.NamespacedName) view {
	m.mu.Lock()
	defer m.mu.Unlock()
	if set, i := m.findLocked(key); i >= 0 && (*set)[i].own != nil {
		return view{Record: *(*set)[i].own, source: remembered, since: (*set)[i].since}
	}
	return view{}
}

// findLocked returns key's set, and its index there or -1.
func (m *memory) findLocked(key types.NamespacedName) (*[]sighting, int) {
	set := &m.sets[maphash.Comparable(m.seed, key)%memorySets]
	return set, slices.IndexFunc(*set, func(s sighting) bool { return s.key == key })
}
