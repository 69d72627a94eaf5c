package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

const namespace = "default"

// rig is the control plane, and the connections that the current measurement has open to it.
type rig struct {
	plane   *testenv.Plane
	version string
	peers   bool
	user    *rest.Config
	tap     testenv.Tap
	keys    int
	delay   time.Duration // each way, on the connections that are opened from now on

	mu      sync.Mutex
	closers []func() error
}

// startRig sets up a service account's rights, so that requests pass through RBAC and flow control as a
// controller's do. An administrator's would skip both.
func startRig(ctx context.Context, peers bool) (*rig, error) {
	plane, err := testenv.Start(ctx)
	if err != nil {
		return nil, err
	}
	account := envtest.User{Name: "system:serviceaccount:default:bench", Groups: []string{"system:serviceaccounts"}}
	admin, meta := plane.Clientset(), metav1.ObjectMeta{Name: "bench"}
	_, roleErr := admin.RbacV1().ClusterRoles().Create(ctx, &rbacv1.ClusterRole{
		ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
			testenv.LeaseRule("get", "create", "patch", "update", "watch"),
			{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"get", "update"}},
		},
	}, metav1.CreateOptions{})
	_, bindErr := admin.RbacV1().ClusterRoleBindings().Create(ctx, &rbacv1.ClusterRoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: account.Name}},
	}, metav1.CreateOptions{})
	version, versionErr := admin.Discovery().ServerVersion()
	user, userErr := plane.Env.AddUser(account, &rest.Config{
		QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
	})
	if err := errors.Join(roleErr, bindErr, versionErr, userErr); err != nil {
		plane.Stop()
		return nil, err
	}
	return &rig{plane: plane, version: version.Major + "." + version.Minor, peers: peers, user: user.Config()}, nil
}

func (r *rig) newKey() types.NamespacedName {
	r.keys++
	return types.NamespacedName{Namespace: namespace, Name: fmt.Sprint("lock-", r.keys)}
}

// connect returns a config with a connection of its own, already open, as a running process would have.
func (r *rig) connect() (*rest.Config, error) {
	cfg := rest.CopyConfig(r.user)
	cfg.Dial = r.dial
	transport, err := rest.TransportFor(cfg)
	if err != nil {
		return nil, err
	}
	cfg.Dial, cfg.TLSClientConfig, cfg.Transport = nil, rest.TLSClientConfig{}, transport
	clientset, err := kubernetes.NewForConfig(cfg)
	if err != nil {
		return nil, err
	}
	_, err = clientset.Discovery().ServerVersion()
	return r.tap.Wrap(cfg), err
}

func (r *rig) dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	r.onHangUp(conn.Close)
	return delayed(conn, r.delay), nil
}

func (r *rig) onHangUp(f func() error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closers = append(r.closers, f)
}

// hangUp closes all connections, so that they do not weigh on the next measurement.
func (r *rig) hangUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.closers {
		_ = f()
	}
	r.closers = nil
}
