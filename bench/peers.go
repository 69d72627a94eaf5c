package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"time"

	"github.com/go-logr/logr"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/utils/ptr"

	"github.com/leaselock/leaselock"
)

// A contender runs section under its lock.
type contender func(ctx context.Context, section func()) error

// A joiner makes a contender that has a client of its own.
type joiner func(ctx context.Context, r *rig, key types.NamespacedName, id string) (contender, error)

// A lock is one implementation.
type lock struct {
	name  string
	limit int // how many it may let in at once
	join  joiner
}

var (
	ours = lock{
		"leaselock", 1, joinWith(func(c *leaselock.Client, key types.NamespacedName) (*leaselock.Lock, error) {
			return c.NewLock(key)
		}),
	}
	customary = lock{"leaderelection 15s/10s/2s", 1, joinElection(2 * time.Second)}
	tuned     = lock{"leaderelection, 100ms retry", 1, joinElection(100 * time.Millisecond)}
	etcdMutex = lock{"etcd concurrency.Mutex", 1, joinEtcd}
	floor     = lock{"two raw Updates (the floor)", 1, joinRaw(update, false)}
	bareFloor = lock{"same, without managedFields", 1, joinRaw(update, true)}
	patches   = lock{"two one-line JSON Patches", 1, joinRaw(patchSpec, false)}
)

func (r *rig) locks() []lock {
	if r.peers {
		return []lock{ours, customary, tuned, etcdMutex}
	}
	return []lock{ours}
}

func (l lock) contenders(ctx context.Context, r *rig, n int) ([]contender, error) {
	key, all := r.newKey(), make([]contender, n)
	for i := range all {
		var err error
		if all[i], err = l.join(ctx, r, key, fmt.Sprint("node-", i)); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (r *rig) newClient(opts ...leaselock.Option) (*leaselock.Client, error) {
	cfg, err := r.connect()
	if err != nil {
		return nil, err
	}
	return leaselock.NewForConfig(cfg, opts...)
}

func (r *rig) newLeases() (*coordinationv1client.CoordinationV1Client, error) {
	cfg, err := r.connect()
	if err != nil {
		return nil, err
	}
	return coordinationv1client.NewForConfig(cfg)
}

func joinWith(newLock func(*leaselock.Client, types.NamespacedName) (*leaselock.Lock, error)) joiner {
	return func(_ context.Context, r *rig, key types.NamespacedName, id string) (contender, error) {
		c, err := r.newClient(leaselock.WithIdentity(id), leaselock.WithLogger(logr.Discard()))
		if err != nil {
			return nil, err
		}
		l, err := newLock(c, key)
		return under(l), err
	}
}

func under(l leaselock.Locker) contender {
	return func(ctx context.Context, section func()) error {
		return leaselock.Do(ctx, l, func(context.Context) error {
			section()
			return nil
		})
	}
}

func joinElection(retry time.Duration) joiner {
	return func(_ context.Context, r *rig, key types.NamespacedName, id string) (contender, error) {
		leases, err := r.newLeases()
		return func(ctx context.Context, section func()) error {
			// Cancelling an election releases the Lease, so that must wait until the section is over.
			election, resign := context.WithCancel(logr.NewContext(context.WithoutCancel(ctx), logr.Discard()))
			defer resign()
			leading, ended := make(chan struct{}), make(chan struct{})
			go leaderelection.RunOrDie(election, leaderelection.LeaderElectionConfig{
				Lock: &resourcelock.LeaseLock{
					LeaseMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}, Client: leases,
					LockConfig: resourcelock.ResourceLockConfig{Identity: id},
				},
				LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: retry,
				ReleaseOnCancel: true,
				Callbacks: leaderelection.LeaderCallbacks{
					OnStartedLeading: func(context.Context) { close(leading) },
					OnStoppedLeading: func() { close(ended) },
				},
			})
			var err error
			select {
			case <-leading:
				section()
			case <-ctx.Done():
				err = ctx.Err()
			}
			resign()
			<-ended
			return err
		}, err
	}
}

func (r *rig) newEtcdSession(ctx context.Context) (*concurrency.Session, error) {
	c, err := clientv3.New(clientv3.Config{
		Endpoints: []string{r.plane.Env.ControlPlane.Etcd.URL.String()}, Context: ctx, Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithContextDialer(func(
			ctx context.Context, address string,
		) (net.Conn, error) {
			return r.dial(ctx, "tcp", address)
		})},
	})
	if err != nil {
		return nil, err
	}
	r.onHangUp(c.Close)
	return concurrency.NewSession(c, concurrency.WithTTL(15))
}

func joinEtcd(ctx context.Context, r *rig, key types.NamespacedName, _ string) (contender, error) {
	session, err := r.newEtcdSession(ctx)
	if err != nil {
		return nil, err
	}
	mutex := concurrency.NewMutex(session, "/bench/"+key.Name)
	return func(wait context.Context, section func()) error {
		if err := mutex.Lock(wait); err != nil {
			return err
		}
		section()
		return mutex.Unlock(ctx)
	}, nil
}

type rawWrite func(
	context.Context, coordinationv1client.LeaseInterface, *coordinationv1.Lease,
) (*coordinationv1.Lease, error)

// joinRaw is for one contender alone: it writes a holder, and takes it off again.
//
// The server keeps managedFields only for an object that was created with some field. Every real lock's
// Lease is; a bare one shows what that tracking costs.
func joinRaw(write rawWrite, bare bool) joiner {
	return func(ctx context.Context, r *rig, key types.NamespacedName, id string) (contender, error) {
		c, err := r.newLeases()
		if err != nil {
			return nil, err
		}
		leases, lease := c.Leases(key.Namespace), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: key.Name}}
		if !bare {
			lease.Spec.LeaseDurationSeconds = ptr.To[int32](15)
		}
		if lease, err = leases.Create(ctx, lease, metav1.CreateOptions{}); err != nil {
			return nil, err
		}
		if tracked := len(lease.ManagedFields) > 0; tracked == bare {
			return nil, fmt.Errorf("bare is %v, and so is whether the Lease has managedFields", bare)
		}
		return func(ctx context.Context, section func()) (err error) {
			now := ptr.To(metav1.NowMicro())
			lease.Spec = coordinationv1.LeaseSpec{
				HolderIdentity: &id, LeaseDurationSeconds: ptr.To[int32](15), AcquireTime: now, RenewTime: now,
			}
			if lease, err = write(ctx, leases, lease); err != nil {
				return err
			}
			section()
			lease.Spec.HolderIdentity, lease.Spec.AcquireTime, lease.Spec.RenewTime = nil, nil, nil
			lease, err = write(ctx, leases, lease)
			return err
		}, nil
	}
}

func update(
	ctx context.Context, leases coordinationv1client.LeaseInterface, l *coordinationv1.Lease,
) (*coordinationv1.Lease, error) {
	return leases.Update(ctx, l, metav1.UpdateOptions{})
}

// patchSpec shows how much of the distance to the floor is the price of JSON Patch as such.
func patchSpec(
	ctx context.Context, leases coordinationv1client.LeaseInterface, l *coordinationv1.Lease,
) (*coordinationv1.Lease, error) {
	body, err := json.Marshal([]struct {
		Op    string                   `json:"op"`
		Path  string                   `json:"path"`
		Value coordinationv1.LeaseSpec `json:"value"`
	}{{"replace", "/spec", l.Spec}})
	if err != nil {
		return nil, err
	}
	return leases.Patch(ctx, l.Name, types.JSONPatchType, body, metav1.PatchOptions{
		FieldValidation: metav1.FieldValidationIgnore,
	})
}
