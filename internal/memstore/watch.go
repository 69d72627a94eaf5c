package memstore

import (
	"context"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

type watcher struct {
	key      types.NamespacedName
	selector labels.Selector
	pending  []watch.Event // guarded by Store.mu
	more     chan struct{}
}

// tell queues the event that a write makes for this watcher, if any. A Lease that stops matching the
// selector is reported as deleted.
func (w *watcher) tell(old, next state) {
	matches := func(st state) bool {
		return st.revision > 0 && !st.deleted && w.selector.Matches(labels.Set(st.lease.Labels))
	}
	event := watch.Event{Type: watch.Modified, Object: next.lease}
	switch did, does := matches(old), matches(next); {
	case !did && !does:
		return
	case !did:
		event.Type = watch.Added
	case !does:
		last := old.lease.DeepCopy()
		last.ResourceVersion = next.lease.ResourceVersion
		event = watch.Event{Type: watch.Deleted, Object: last}
	}
	w.pending = append(w.pending, event)
	select {
	case w.more <- struct{}{}:
	default:
	}
}

// Watch streams the changes to the one Lease that opts selects by name, until ctx ends.
func (s *Store) Watch(ctx context.Context, namespace string, opts metav1.ListOptions) (<-chan watch.Event, error) {
	byName, err := fields.ParseSelector(opts.FieldSelector)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	w := &watcher{key: types.NamespacedName{Namespace: namespace}, more: make(chan struct{}, 1)}
	w.key.Name, _ = byName.RequiresExactMatch(metav1.ObjectNameField)
	if w.selector, err = labels.Parse(opts.LabelSelector); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	after, _ := strconv.Atoi(opts.ResourceVersion) // Without one it starts with the Lease as it is.
	if err := s.subscribe(w, after); err != nil {
		return nil, err
	}
	events := make(chan watch.Event)
	go func() {
		defer close(events)
		defer s.unsubscribe(w)
		for {
			select {
			case <-w.more:
			case <-ctx.Done():
				return
			}
			for _, event := range s.takePending(w) {
				select {
				case events <- event:
				case <-ctx.Done():
					return
				}
			}
		}
	}()
	return events, nil
}

func (s *Store) subscribe(w *watcher, after int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	past := s.history[w.key]
	if after > 0 && len(past) > historySize && after < past[0].revision {
		return apierrors.NewResourceExpired("too old resource version")
	}
	var previous state
	for i, st := range past {
		switch {
		case after == 0 && i == len(past)-1:
			w.tell(state{}, st)
		case after > 0 && st.revision > after:
			w.tell(previous, st)
		}
		previous = st
	}
	if s.watchers == nil {
		s.watchers = map[*watcher]bool{}
	}
	s.watchers[w] = true
	return nil
}

func (s *Store) unsubscribe(w *watcher) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.watchers, w)
}

func (s *Store) takePending(w *watcher) (events []watch.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	events, w.pending = w.pending, nil
	return events
}

// Watches returns how many watches are open.
func (s *Store) Watches() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.watchers)
}
