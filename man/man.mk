dist_man1_MANS = man/kvshm.1
dist_man7_MANS = man/kvshm.7
dist_man3_MANS = \
	man/kvshm_beacon_open.3 \
	man/kvshm_connector.3 \
	man/kvshm_events_open.3 \
	man/kvshm_inspector_open.3 \
	man/kvshm_last_error.3 \
	man/kvshm_launch_start.3 \
	man/kvshm_layout_create.3 \
	man/kvshm_leader_create.3 \
	man/kvshm_leader_fd.3 \
	man/kvshm_message_send.3 \
	man/kvshm_model_read.3 \
	man/kvshm_recorder_open.3 \
	man/kvshm_sched_create.3 \
	man/kvshm_seq_admit.3 \
	man/kvshm_seq_create.3 \
	man/kvshm_seq_retain.3 \
	man/kvshm_seq_set_output.3 \
	man/kvshm_step_publish.3 \
	man/kvshm_store_open.3 \
	man/kvshm_store_server_create.3 \
	man/kvshm_worker_attach.3 \
	man/kvshm_worker_comm.3 \
	man/kvshm_worker_tables.3 \
	man/kvshm_worker_next.3

# A page covers several functions. Each of the others gets a link to it.
man3_aliases = sed -n '/^\.Nm kvshm_/ { s/^\.Nm //; s/ .*//; p; }' "$(srcdir)/$$page" | sed 1d
install-data-hook:
	for page in $(dist_man3_MANS); do for alias in `$(man3_aliases)`; do \
	  ln -sf "$${page#man/}" "$(DESTDIR)$(man3dir)/$$alias.3" || exit; done; done
uninstall-hook:
	for page in $(dist_man3_MANS); do for alias in `$(man3_aliases)`; do \
	  rm -f "$(DESTDIR)$(man3dir)/$$alias.3"; done; done
