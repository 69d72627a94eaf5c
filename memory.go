package leaselock

import (
	"hash/maphash"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	memoryKeys    = 4096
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
type memory struct {
	seed maphash.Seed

	mu        sync.Mutex // makes note atomic
	sightings *lru.Cache // of types.NamespacedName to sighting
}

type sighting struct {
	version uint64 // hashed, because a holder's name can be of any size
	since   time.Time
	own     *record.Record // set if the last that was seen is the reply to a write
}

func newMemory() *memory {
	return &memory{seed: maphash.MakeSeed(), sightings: lru.New(memoryKeys)}
}

// note records that r has just been seen.
func (m *memory) note(r record.Record, from source) view {
	s := sighting{version: maphash.Comparable(m.seed, r.Version()), since: time.Now()}
	if from == written && r.Size() <= maxRecordSize {
		s.own = &r
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if last, ok := m.lookup(r.Key); ok && last.version == s.version {
		s.since = last.since
	}
	if r.Exists {
		m.sightings.Add(r.Key, s)
	} else {
		m.sightings.Remove(r.Key)
	}
	return view{Record: r, source: from, since: s.since}
}

// recall returns the Lease as this Client's last write left it, unless it has been seen since.
func (m *memory) recall(key types.NamespacedName) view {
	if last, ok := m.lookup(key); ok && last.own != nil {
		return view{Record: *last.own, source: remembered, since: last.since}
	}
	return view{}
}

func (m *memory) lookup(key types.NamespacedName) (sighting, bool) {
	value, _ := m.sightings.Get(key)
	s, ok := value.(sighting)
	return s, ok
}
