package store

import (
	"runtime"
	"sync"

	"k8s.io/apimachinery/pkg/watch"
)

const (
	// maxUnread is well under the 100 unread events at which a fake's watcher panics.
	maxUnread = 48
	// maxYields ends a write's wait for readers, in case the writes before it are blocked.
	maxYields = 10_000
)

// fakeWatchers keeps a burst of writes from outrunning the watches on a fake, which gets every event of its
// namespace. It is global because many Clients may share one fake. It uses no channel and no timer, because
// they may be in different synctest bubbles.
var fakeWatchers watchers

type watchers struct {
	mu      sync.Mutex
	open    map[<-chan watch.Event]bool
	writing int
}

func (w *watchers) add(events <-chan watch.Event) (remove func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.open == nil {
		w.open = map[<-chan watch.Event]bool{}
	}
	w.open[events] = true
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.open, events)
	}
}

// admitWrite yields until every watch has room for one more event.
func (w *watchers) admitWrite() (done func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for yields := 0; yields < maxYields && w.crowdedLocked(); yields++ {
		w.mu.Unlock()
		runtime.Gosched()
		w.mu.Lock()
	}
	w.writing++
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.writing--
	}
}

func (w *watchers) crowdedLocked() bool {
	for events := range w.open {
		if len(events)+w.writing >= maxUnread {
			return true
		}
	}
	return false
}
