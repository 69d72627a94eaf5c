// Package memstore keeps Leases in memory as strictly as kube-apiserver does: UIDs, one rising
// resourceVersion, JSON Patch, preconditions, validation, finalizers, managedFields and watches with label
// selectors. The test kit and the simulation run the real protocol over it.
package memstore

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// historySize is how many past states of a Lease a watch can start from.
const historySize = 64

var leases = coordinationv1.Resource("leases")

// A Store is safe for concurrent use, and its zero value is empty. The Leases that it returns are shared:
// copy one before changing it.
type Store struct {
	// Mutate, if set, is a mutating admission webhook. Set it before the first request.
	Mutate func(*coordinationv1.Lease, Options)

	mu       sync.Mutex
	revision int
	history  map[types.NamespacedName][]state // oldest first
	watchers map[*watcher]bool
}

// state is a Lease as one write left it.
type state struct {
	revision int
	lease    *coordinationv1.Lease // for a deletion, as it was before
	deleted  bool
	owners   owners
}

// Options is how a write is made.
type Options struct {
	Manager string
	DryRun  bool
	// ClockAhead is how wrong the clock of the server that takes the write is.
	ClockAhead time.Duration
}

// Get returns a Lease as it was that many writes ago.
func (s *Store) Get(key types.NamespacedName, writesAgo int) (*coordinationv1.Lease, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	st, err := s.findLocked(key, writesAgo)
	return st.lease, err
}

func (s *Store) findLocked(key types.NamespacedName, writesAgo int) (state, error) {
	if i := len(s.history[key]) - 1 - writesAgo; i >= 0 && !s.history[key][i].deleted {
		return s.history[key][i], nil
	}
	return state{}, apierrors.NewNotFound(leases, key.Name)
}

// List returns the Leases in a namespace that selector matches, by name.
func (s *Store) List(namespace string, selector labels.Selector) []coordinationv1.Lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	var found []coordinationv1.Lease
	for key := range s.history {
		if st, err := s.findLocked(key, 0); err == nil && key.Namespace == namespace &&
			selector.Matches(labels.Set(st.lease.Labels)) {
			found = append(found, *st.lease)
		}
	}
	slices.SortFunc(found, func(a, b coordinationv1.Lease) int { return cmp.Compare(a.Name, b.Name) })
	return found
}

// Create stores a new Lease.
func (s *Store) Create(lease *coordinationv1.Lease, opts Options) (*coordinationv1.Lease, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := s.findLocked(keyOf(lease), 0); err == nil {
		return nil, apierrors.NewAlreadyExists(leases, lease.Name)
	}
	lease = lease.DeepCopy()
	lease.UID, lease.CreationTimestamp = types.UID("uid-"+strconv.Itoa(s.revision)), metav1.Now().Rfc3339Copy()
	return s.storeLocked(state{lease: &coordinationv1.Lease{}}, lease, opts)
}

// Patch applies a JSON Patch.
func (s *Store) Patch(key types.NamespacedName, body []byte, opts Options) (*coordinationv1.Lease, error) {
	return s.Edit(key, opts, func(lease *coordinationv1.Lease) error {
		if applyPatch(lease, body) != nil {
			return apierrors.NewGenericServerResponse(http.StatusUnprocessableEntity, "", leases, "", "", 0, false)
		}
		return nil
	})
}

// Edit changes a Lease in one step, unless change returns an error.
func (s *Store) Edit(
	key types.NamespacedName, opts Options, change func(*coordinationv1.Lease) error,
) (*coordinationv1.Lease, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, err := s.findLocked(key, 0)
	if err != nil {
		return nil, err
	}
	lease := old.lease.DeepCopy()
	if err := change(lease); err != nil {
		return nil, err
	}
	return s.storeLocked(old, lease, opts)
}

// Delete removes a Lease, or marks it as terminating if it has finalizers.
func (s *Store) Delete(key types.NamespacedName, pre *metav1.Preconditions) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, err := s.findLocked(key, 0)
	switch {
	case err != nil:
		return err
	case pre != nil && (pre.UID != nil && *pre.UID != old.lease.UID ||
		pre.ResourceVersion != nil && *pre.ResourceVersion != old.lease.ResourceVersion):
		return apierrors.NewConflict(leases, key.Name, errors.New("precondition failed"))
	case old.lease.DeletionTimestamp == nil:
		lease, now := old.lease.DeepCopy(), metav1.Now().Rfc3339Copy()
		lease.DeletionTimestamp = &now
		s.commitLocked(old, state{lease: lease, owners: old.owners})
	}
	return nil
}

func (s *Store) storeLocked(old state, lease *coordinationv1.Lease, opts Options) (*coordinationv1.Lease, error) {
	next := state{lease: lease}
	next.owners, lease.ManagedFields = old.owners.after(old.lease, lease, opts)
	if s.Mutate != nil {
		s.Mutate(lease, opts)
	}
	if problems := validate(lease); len(problems) > 0 {
		return nil, apierrors.NewInvalid(coordinationv1.SchemeGroupVersion.WithKind("Lease").GroupKind(),
			lease.Name, problems)
	}
	if !opts.DryRun {
		s.commitLocked(old, next)
	}
	return lease, nil
}

func validate(lease *coordinationv1.Lease) field.ErrorList {
	meta := field.NewPath("metadata")
	problems := apivalidation.ValidateOwnerReferences(lease.OwnerReferences, meta.Child("ownerReferences"))
	if apivalidation.ValidateAnnotationsSize(lease.Annotations) != nil {
		problems = append(problems,
			field.TooLong(meta.Child("annotations"), "", apivalidation.TotalAnnotationSizeLimitB))
	}
	if d := lease.Spec.LeaseDurationSeconds; d != nil && *d <= 0 {
		problems = append(problems,
			field.Invalid(field.NewPath("spec", "leaseDurationSeconds"), *d, "must be greater than 0"))
	}
	return problems
}

func (s *Store) commitLocked(old, next state) {
	s.revision++
	next.revision, next.lease.ResourceVersion = s.revision, strconv.Itoa(s.revision)
	next.deleted = next.lease.DeletionTimestamp != nil && len(next.lease.Finalizers) == 0
	if s.history == nil {
		s.history = map[types.NamespacedName][]state{}
	}
	key := keyOf(next.lease)
	past := s.history[key]
	s.history[key] = append(past[max(len(past)-historySize, 0):], next)
	for w := range s.watchers {
		if w.key == key {
			w.tell(old, next)
		}
	}
}

func keyOf(lease *coordinationv1.Lease) types.NamespacedName {
	return types.NamespacedName{Namespace: lease.Namespace, Name: lease.Name}
}
